// Turns Surya's HTML into GitHub's Markdown, with formulas between dollar signs.

extension String {
    fileprivate func replacing(pattern: String, by text: String) -> String {
        replacingMatches(of: pattern) { _ in text }
    }

    /// The words, with one space between them.
    fileprivate var onOneLine: String { trimmed.replacing(pattern: #"\s+"#, by: " ") }

    fileprivate var escapedAsMarkdown: String {
        replacing(pattern: #"[ \t\r\n]+"#, by: " ").replacingMatches(of: #"[\\`*_\[\]<$~]|&(?=#?\w+;)"#) {
            "\\" + $0[0]
        }
    }

    /// Returns a run of backticks that is longer than any in the text.
    fileprivate func fence(atLeast least: Int) -> String {
        let runs = pieces(around: "`+").compactMap(\.groups.first)
        return String(repeating: "`", count: Swift.max(least, (runs.map(\.utf8.count).max() ?? 0) + 1))
    }
}

extension Markup {
    private static let headings = ["h1", "h2", "h3", "h4", "h5", "h6"]
    private static let blocks = headings + ["p", "div", "pre", "ul", "ol", "li", "table", "hr"]
    private static let marks = ["b": "**", "strong": "**", "i": "*", "em": "*", "del": "~~"]
    private static let kept = ["sup", "sub", "u"]  // Markdown has no mark for these

    /// The Markdown of what is inside this element.
    var markdown: String {
        var (parts, run) = ([String](), [Markup]())
        for child in children {
            if Self.blocks.contains(child.tag ?? "") || child.attributes["display"] == "block" {
                parts += [Self.paragraph(run), child.asBlock]
                run = []
            } else {
                run.append(child)
            }
        }
        return (parts + [Self.paragraph(run)]).filter { !$0.isEmpty }.joined(separator: "\n\n")
    }

    private var asBlock: String {
        if let level = Self.headings.firstIndex(of: tag ?? "") {
            let title = Self.lines(children).joined(separator: " ").replacing(pattern: "#", by: "\\#")
            return title.isEmpty ? "" : String(repeating: "#", count: level + 1) + " " + title
        }
        switch tag {
        case "pre", "math":
            let fence = tag == "pre" ? text.fence(atLeast: 3) : "$$"
            return "\(fence)\n\(text.replacing(pattern: #"\A\n+|\n+\z"#, by: ""))\n\(fence)"
        case "ul", "ol": return asList
        case "table": return asTable
        case "hr": return "---"
        default: return markdown
        }
    }

    private var asList: String {
        let texts = children.map { Markup(tag: "", children: [$0]).markdown }.filter { !$0.isEmpty }
        return zip(1..., texts).map { number, text in
            var (mark, text) = (tag == "ol" ? "\(number). " : "- ", text)
            // Surya copies an item's own bullet or number into its text.
            let found = text.pieces(around: #"\A(?:([0-9]{1,9})\\([.)])|[•◦▪]|\\[-*]) "#)
            if found.count == 2 {
                let own = found[0].groups
                (mark, text) = (own[1].isEmpty ? "- " : "\(own[1])\(own[2]) ", found[1].before)
            }
            return mark + text.replacing(pattern: #"\n(?=[^\n])"#, by: "\n" + String(repeating: " ", count: mark.count))
        }.joined(separator: "\n")
    }

    /// A pipe table. One that this cannot express, such as one with merged cells, stays HTML.
    private var asTable: String {
        let html = html.replacing(pattern: #"\n(?=\s*\n)"#, by: "&#10;")  // a blank line would end it
        let captions = elements.filter { $0.tag == "caption" }
        let rows = elements.filter { $0.tag != "caption" }.flatMap { $0.tag == "tr" ? [$0] : $0.elements }
        let cells = rows.map { row in
            row.elements.map {
                Self.lines($0.children).joined(separator: " <br> ").replacing(pattern: #"\|"#, by: "\\|")
            }
        }
        let held = (captions + rows.flatMap(\.elements)).map(\.text).joined()
        let isWhole = held.replacing(pattern: #"\s"#, by: "") == text.replacing(pattern: #"\s"#, by: "")
        let width = cells.map(\.count).max() ?? 0
        guard isWhole, width > 0, !html.hasMatch(of: #"span="(?!1")|.<table|<td[^>]*>[^<]*<t[dr]"#) else { return html }
        var lines = cells.map { row in
            let padded = row + [String](repeating: "", count: width - row.count)
            return "| \(padded.joined(separator: " | ")) |"
        }
        lines.insert("|" + String(repeating: " --- |", count: width), at: 1)
        return (captions.map { Self.paragraph($0.children) } + [lines.joined(separator: "\n")]).joined(
            separator: "\n\n")
    }

    private static func paragraph(_ nodes: [Markup]) -> String {
        // At the start of a line, these would begin a heading, a quote, a list or a table.
        lines(nodes).map { $0.replacingMatches(of: #"\A(?:[0-9]+(?=[.)](?: |\z))|(?=[-+#>=|]))"#) { $0[0] + "\\" } }
            .joined(separator: "  \n")
    }

    private static func lines(_ nodes: [Markup]) -> [String] {
        joined(nodes).replacing(pattern: " +", by: " ").pieces(around: #"\A | ?\n ?| \z"#).map(\.before).filter {
            !$0.isEmpty
        }
    }

    private static func joined(_ nodes: [Markup]) -> String {
        nodes.map(\.asInline).reduce(into: "") { text, piece in
            let last = text.unicodeScalars.last
            let wouldMerge = last?.isOne(of: "*~`$") == true && last == piece.unicodeScalars.first
            text += (wouldMerge ? "<!---->" : "") + piece
        }
    }

    /// Running text, with a newline for each line break.
    private var asInline: String {
        guard let tag else { return own.escapedAsMarkdown }
        if ["math", "code", "chem"].contains(tag) {
            let text = text.onOneLine
            let fence = tag == "math" ? "$" : text.fence(atLeast: 1)
            let gap = tag != "math" && text.unicodeScalars.contains("`") ? " " : ""
            return text.isEmpty ? "" : "\(fence)\(gap)\(text)\(gap)\(fence)"
        }
        if tag == "input" {
            guard ["checkbox", "radio"].contains(attributes["type"]) else {
                return attributes["value"]?.escapedAsMarkdown ?? ""
            }
            return attributes["checked"] == nil ? "☐ " : "☒ "
        }
        let inner = Self.joined(children)
        if tag == "a", let target = attributes["href"], !target.isEmpty {
            return "[\(inner)](<\(target.onOneLine.replacing(pattern: "[<>]", by: ""))>)"
        }
        if Self.marks[tag] != nil || Self.kept.contains(tag) { return Self.marked(inner, as: tag) }
        return tag == "br" || Self.blocks.contains(tag) ? "\n\(inner)\n" : inner
    }

    /// Puts emphasis around text. Markdown's marks can fail beside punctuation, so there the tag stays.
    private static func marked(_ inner: String, as tag: String) -> String {
        let stops = marks[tag] == nil ? "" : "[.,:;!?]*"
        return inner.replacingMatches(of: #"\A([ \n]*+)(.*?)(\#(stops)[ \n]*)\z"#) { match in
            let core = match[2]
            guard let mark = marks[tag], core.hasMatch(of: #"\A[\p{L}\p{N}](?:.*[\p{L}\p{N}])?\z"#) else {
                return core.isEmpty ? match[0] : "\(match[1])<\(tag)>\(core)</\(tag)>\(match[3])"
            }
            return "\(match[1])\(mark)\(core)\(mark)\(match[3])"
        }
    }
}
