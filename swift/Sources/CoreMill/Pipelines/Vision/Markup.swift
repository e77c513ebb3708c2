/// A piece of a model's HTML: an element, or text with its entities decoded.
struct Markup {
    private static let void = Set(
        "area base br col embed hr img input link meta source track wbr".split(separator: " "))
    private static let deepest = 64  // a loop can open thousands of tags

    /// Nil for text.
    var tag: String?
    var attributes: [String: String] = [:]
    var children: [Markup] = []
    /// The characters, if this is text.
    var own = ""

    var elements: [Markup] { children.filter { $0.tag != nil } }

    /// All the text inside it, with a newline for each `br`.
    var text: String { tag == "br" ? "\n" : own + children.map(\.text).joined() }

    /// The HTML that Surya's client gives: tags closed, and attributes sorted, less those for a box or a label.
    var html: String {
        guard let tag else { return Self.escaped(own) }
        let kept = attributes.filter { $0.key != "data-bbox" && $0.key != "data-label" }.sorted { $0.key < $1.key }
        let opening = tag + kept.map { " \($0.key)=\(Self.quoted($0.value))" }.joined()
        return Self.void.contains(tag[...]) ? "<\(opening)/>" : "<\(opening)>\(children.map(\.html).joined())</\(tag)>"
    }

    private static func escaped(_ text: String) -> String {
        text.replacingMatches(of: "[&<>]") { ["&": "&amp;", "<": "&lt;"][$0[0]] ?? "&gt;" }
    }

    private static func quoted(_ value: String) -> String {
        let signs = value.unicodeScalars
        if signs.contains("\"") && !signs.contains("'") { return "'\(escaped(value))'" }
        return "\"\(escaped(value).replacingMatches(of: "\"") { _ in "&quot;" })\""
    }
}

extension Markup {
    private static let tagPattern =
        #"<(/?)([a-zA-Z][^\s/>]*+)((?:=\s*"[^"]*"|=\s*'[^']*'|[^>])*+)>|<!--.*?-->|<[!?][^>]*>"#
    private static let attributePattern = #"([^\s/][^\s/=]*)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*)))?"#

    /// The names of Latin-1's characters, from U+00A0 on.
    private static let latinNames = """
        nbsp iexcl cent pound curren yen brvbar sect uml copy ordf laquo not shy reg macr deg plusmn sup2 sup3 acute \
        micro para middot cedil sup1 ordm raquo frac14 frac12 frac34 iquest Agrave Aacute Acirc Atilde Auml Aring \
        AElig Ccedil Egrave Eacute Ecirc Euml Igrave Iacute Icirc Iuml ETH Ntilde Ograve Oacute Ocirc Otilde Ouml \
        times Oslash Ugrave Uacute Ucirc Uuml Yacute THORN szlig agrave aacute acirc atilde auml aring aelig ccedil \
        egrave eacute ecirc euml igrave iacute icirc iuml eth ntilde ograve oacute ocirc otilde ouml divide oslash \
        ugrave uacute ucirc uuml yacute thorn yuml
        """.split(separator: " ")
    private static let otherEntities = [
        "amp": "&", "lt": "<", "gt": ">", "quot": "\"", "apos": "'", "ndash": "–", "mdash": "—", "lsquo": "‘",
        "rsquo": "’", "ldquo": "“", "rdquo": "”", "bull": "•", "hellip": "…", "euro": "€", "trade": "™",
    ]

    private static func decoded(_ text: String) -> String {
        text.replacingMatches(of: "&(?:#([0-9]+)|#[xX]([0-9a-fA-F]+)|([a-zA-Z0-9]+));") { match in
            let latin = latinNames.firstIndex(of: match[3][...]).map { UInt32(0xa0 + $0) }
            let code = UInt32(match[1]) ?? UInt32(match[2], radix: 16) ?? latin
            return code.flatMap { Unicode.Scalar($0) }.map { String($0) } ?? otherEntities[match[3]] ?? match[0]
        }
    }

    /// Parses HTML, however broken, into an element that holds it all. An end tag closes what was opened inside it.
    init(parsing html: String) {
        var open = [Markup(tag: "")]
        func close(from depth: Int) {
            while open.count > depth {
                let inner = open.removeLast()
                open[open.count - 1].children.append(inner)
            }
        }
        for (before, groups) in html.pieces(around: Self.tagPattern) {
            if !before.isEmpty {
                var text = Self.decoded(before)
                if let last = open[open.count - 1].children.last, last.tag == nil {
                    text = open[open.count - 1].children.removeLast().own + text
                }
                if text.unicodeScalars.allSatisfy({ $0.isOne(of: " \t\n\u{c}\r") }),
                    !open.contains(where: { $0.tag == "pre" })
                {
                    text = text.unicodeScalars.contains("\n") ? "\n" : " "
                }
                open[open.count - 1].children.append(Markup(own: text))
            }
            guard groups.count == 4, !groups[2].isEmpty else { continue }
            let tag = groups[2].lowercased()
            if groups[1] == "/" {
                if let depth = open.lastIndex(where: { $0.tag == tag }) { close(from: depth) }
                continue
            }
            let pairs = groups[3].pieces(around: Self.attributePattern).dropLast().map {
                ($0.groups[1].lowercased(), Self.decoded($0.groups[2...].joined()))
            }
            let isEmpty = Self.void.contains(tag[...]) || groups[3].utf8.last == UInt8(ascii: "/")
            open.append(Markup(tag: tag, attributes: Dictionary(pairs) { $1 }))
            if isEmpty || open.count > Self.deepest + 1 { close(from: open.count - 1) }
        }
        close(from: 1)
        self = open[0]
    }
}
