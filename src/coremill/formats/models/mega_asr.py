"""The folders of Mega-ASR's release, and what its router hears."""

from coremill.formats.manifest.recipes import LogMel

ROUTER_FILE = "audio_quality_router/best_acc_model.safetensors"
BASE_FOLDER, ADAPTER_FOLDER = "Qwen3-ASR-1.7B", "mega-asr-merged"  # despite its name, the second is a LoRA
ROUTES = ("base", "adapted")  # for clean sound, and for degraded
THRESHOLD = 0.5
HEADS = 4  # the one size that no tensor shows
FEATURES = LogMel(
    16000, window=400, hop=160, min_samples=400, floor=1e-10, decades=None, offset=4, scale=4, last_frame=True
)
