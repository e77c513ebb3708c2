"""What Whisper hears, the names of its languages, and when its makers' decoder tries again."""

from coremill.formats.manifest.recipes import Fallback, LogMel

FRAMES_PER_VECTOR = 2  # the second convolution's stride
MEDIAN_VECTORS = 7
FEATURES = LogMel(16000, window=400, hop=160, min_samples=400, floor=1e-10, decades=8, offset=4, scale=4)
FALLBACK = Fallback(
    temperatures=(0.2, 0.4, 0.6, 0.8, 1.0),
    compression_ratio=2.4,
    mean_logprob=-1.0,
    no_speech=0.6,
    prompt_temperature=0.5,
)

_LANGUAGES = """af:Afrikaans am:Amharic ar:Arabic as:Assamese az:Azerbaijani ba:Bashkir be:Belarusian bg:Bulgarian
    bn:Bengali bo:Tibetan br:Breton bs:Bosnian ca:Catalan cs:Czech cy:Welsh da:Danish de:German el:Greek en:English
    es:Spanish et:Estonian eu:Basque fa:Persian fi:Finnish fo:Faroese fr:French gl:Galician gu:Gujarati ha:Hausa
    haw:Hawaiian he:Hebrew hi:Hindi hr:Croatian ht:Haitian_Creole hu:Hungarian hy:Armenian id:Indonesian
    is:Icelandic it:Italian ja:Japanese jw:Javanese ka:Georgian kk:Kazakh km:Khmer kn:Kannada ko:Korean la:Latin
    lb:Luxembourgish ln:Lingala lo:Lao lt:Lithuanian lv:Latvian mg:Malagasy mi:Maori mk:Macedonian ml:Malayalam
    mn:Mongolian mr:Marathi ms:Malay mt:Maltese my:Myanmar ne:Nepali nl:Dutch nn:Nynorsk no:Norwegian oc:Occitan
    pa:Punjabi pl:Polish ps:Pashto pt:Portuguese ro:Romanian ru:Russian sa:Sanskrit sd:Sindhi si:Sinhala sk:Slovak
    sl:Slovenian sn:Shona so:Somali sq:Albanian sr:Serbian su:Sundanese sv:Swedish sw:Swahili ta:Tamil te:Telugu
    tg:Tajik th:Thai tk:Turkmen tl:Tagalog tr:Turkish tt:Tatar uk:Ukrainian ur:Urdu uz:Uzbek vi:Vietnamese
    yi:Yiddish yo:Yoruba yue:Cantonese zh:Chinese"""
_OTHER_NAMES = """burmese:my valencian:ca flemish:nl haitian:ht letzeburgesch:lb pushto:ps panjabi:pa moldavian:ro
    moldovan:ro sinhalese:si castilian:es mandarin:zh"""
OTHER_NAMES = dict(
    pair.split(":") for pair in _OTHER_NAMES.split()
)  # the codes of further names, in lower case
LANGUAGES = dict(pair.replace("_", " ").split(":") for pair in _LANGUAGES.split())
