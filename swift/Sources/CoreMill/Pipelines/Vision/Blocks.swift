/// How Surya's replies become blocks. After a loop, the model is asked again at each of `temperatures`.
struct BlockRules: Decodable, Sendable {
    /// By the model's own word.
    let labels: [String: String]
    let textLabels, skippedLabels: [String]
    let temperatures: [Double]
    let topP: Double

    private func block(_ label: String, at box: OCRPage.Box) -> OCRPage.Block {
        let name = labels[label] ?? label
        return .init(label: name, rawLabel: label, box: box, isSkipped: skippedLabels.contains(name))
    }

    /// Returns a block for each outermost `div` that has a label and a box.
    func blocks(ofPage page: Markup, on picture: RGBImage) -> [OCRPage.Block] {
        page.elements.compactMap { div in
            guard div.tag == "div", let label = div.attributes["data-label"], !label.isEmpty,
                let box = OCRPage.Box(div.attributes["data-bbox"].map(JSONValue.string), on: picture)
            else { return nil }
            var block = block(label, at: box)
            if !block.isSkipped {
                // As in Surya's client, text that is in no inner tag has its entities decoded.
                block.html = div.children.map { $0.tag == nil ? $0.own : $0.html }.joined().trimmed
                block.markdown = div.markdown
            }
            return block
        }
    }

    /// Returns the blocks of a layout, with no content, or nil if the reply is not one.
    func blocks(ofLayout reply: String, on picture: RGBImage) -> [OCRPage.Block]? {
        reply.entries(on: picture)?.map { entry, box in
            var block = block(entry["label"]?.stringValue ?? "block", at: box)
            if case .integer(let count) = entry["count"] { block.count = max(count, 0) }
            return block
        }
    }
}

extension OCRPage.TableGrid {
    init?(parsing reply: String, on picture: RGBImage) {
        guard let entries = reply.entries(on: picture) else { return nil }
        func boxes(_ label: String) -> [OCRPage.Box] {
            entries.filter { $0.entry["label"]?.stringValue?.trimmed == label }.map(\.box)
        }
        self.init(rows: boxes("Row"), columns: boxes("Col"))
    }
}

extension OCRPage.Box {
    private static let scale = 1000.0  // of a box in a reply

    /// Scales a reply's four numbers to pixels.
    fileprivate init?(_ given: JSONValue?, on picture: RGBImage) {
        let words = given?.stringValue?.split { $0.isWhitespace || $0 == "," }
        let numbers = words?.map { Double($0) } ?? given?.items?.map(\.numberValue) ?? []
        let sides = [picture.width, picture.height, picture.width, picture.height]
        let edges = zip(numbers, sides).compactMap { number, side in number.map { $0 / Self.scale * Double(side) } }
        guard numbers.count == 4, edges.count == 4, edges.allSatisfy(\.isFinite) else { return nil }
        self.init(
            left: min(edges[0], edges[2]), top: min(edges[1], edges[3]), right: max(edges[0], edges[2]),
            bottom: max(edges[1], edges[3]))
    }

    /// Returns the box as a reply has it.
    fileprivate func written(on picture: RGBImage) -> String {
        let sides = [picture.width, picture.height, picture.width, picture.height]
        return zip([left, top, right, bottom], sides).map { edge, side in
            String(Int(exactly: (edge * Self.scale / Double(side)).rounded(.toNearestOrEven)) ?? 0)
        }.joined(separator: " ")
    }
}

extension OCRPage.Block {
    /// Returns the block as a reply for a whole page has it.
    func div(on picture: RGBImage) -> String {
        "<div data-bbox=\"\(box.written(on: picture))\" data-label=\"\(rawLabel)\">\(html)</div>"
    }
}

extension String {
    /// A reply without the code fence and the white space around it.
    var withoutFence: String {
        trimmed.scalars.hasPrefix("```")
            ? trimmed.replacingMatches(of: #"\A```[a-zA-Z]*\n|\n```\z"#) { _ in "" }.trimmed : trimmed
    }

    /// Returns the objects with a box in a reply's JSON list, or nil if it has no such list.
    fileprivate func entries(on picture: RGBImage) -> [(entry: JSONValue, box: OCRPage.Box)]? {
        pieces(around: #"\[.*\]"#)[0].groups.first.flatMap { JSONValue(parsing: $0) }?.items?.compactMap { entry in
            OCRPage.Box(entry["bbox"], on: picture).map { (entry, $0) }
        }
    }
}
