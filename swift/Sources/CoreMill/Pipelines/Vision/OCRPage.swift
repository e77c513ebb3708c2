/// The reply for one page, and what it holds. Only Surya gives blocks and tables.
///
/// It also has the properties of its ``generation``, such as `text` and `stopReason`.
@dynamicMemberLookup
public struct OCRPage: Sendable, Codable {
    /// A rectangle in the picture's pixels, from its top left.
    public struct Box: Sendable, Hashable, Codable {
        /// The edges.
        public var left, top, right, bottom: Double

        /// Creates a box from its edges.
        public init(left: Double, top: Double, right: Double, bottom: Double) {
            (self.left, self.top, self.right, self.bottom) = (left, top, right, bottom)
        }

        /// Returns the area that two boxes share, or nil.
        public func intersection(_ other: Box) -> Box? {
            let shared = Box(
                left: max(left, other.left), top: max(top, other.top), right: min(right, other.right),
                bottom: min(bottom, other.bottom))
            return shared.left < shared.right && shared.top < shared.bottom ? shared : nil
        }
    }

    /// One region of a page, with the fields that Surya's client gives it.
    public struct Block: Sendable, Hashable, Codable {
        /// Its kind, such as "Text", "SectionHeader", "Table" or "Picture".
        public var label: String
        /// The model's own word for that.
        public var rawLabel: String
        /// Where it is.
        public var box: Box
        /// Its place on the page, from 0. A block that was dropped as blank can leave a gap.
        public var readingOrder: Int
        /// The mean probability of the tokens of the reply that it came from.
        public var confidence: Double
        /// Its content. It is the model's, so sanitise it before a web view shows it.
        public var html: String
        /// The same as Markdown.
        public var markdown: String
        /// Whether it is of a kind that is not read, such as a picture.
        public var isSkipped: Bool
        /// Whether the reply for this block alone still looped at the last attempt.
        public var hasError: Bool
        /// For the task "layout", the model's estimate of the tokens in its content.
        public var count: Int

        /// Creates a block, as for a preview or a test. A nil `rawLabel` is `label`.
        public init(
            label: String, rawLabel: String? = nil, box: Box, readingOrder: Int = 0, confidence: Double = 1,
            html: String = "", markdown: String = "", isSkipped: Bool = false, hasError: Bool = false, count: Int = 0
        ) {
            (self.label, self.rawLabel, self.box, self.readingOrder) = (label, rawLabel ?? label, box, readingOrder)
            (self.confidence, self.html, self.markdown) = (confidence, html, markdown)
            (self.isSkipped, self.hasError, self.count) = (isSkipped, hasError, count)
        }
    }

    /// Where a table's row crosses a column.
    public struct Cell: Sendable, Hashable, Codable {
        /// Its row and column, counted from 0.
        public var row, column: Int
        /// Where it is.
        public var box: Box

        /// Creates a cell.
        public init(row: Int, column: Int, box: Box) { (self.row, self.column, self.box) = (row, column, box) }
    }

    /// The boxes of a table's rows and columns.
    public struct TableGrid: Sendable, Hashable, Codable {
        /// The rows and the columns, in the model's order.
        public var rows, columns: [Box]

        /// The cells, row by row.
        public var cells: [Cell] {
            rows.indices.flatMap { row in
                columns.indices.compactMap { column in
                    rows[row].intersection(columns[column]).map { Cell(row: row, column: column, box: $0) }
                }
            }
        }

        /// Creates a table.
        public init(rows: [Box], columns: [Box]) { (self.rows, self.columns) = (rows, columns) }
    }

    /// The model's reply. For a page that was read in parts, it is their replies joined.
    public internal(set) var generation = Generation()
    /// The whole picture.
    public var bounds: Box
    /// The page as Markdown. For a model that writes plain text, it is `text`.
    public var markdown: String
    /// For the tasks "page" and "layout", the page's regions in reading order.
    public var blocks: [Block]
    /// For the task "table", its rows, columns and cells.
    public var table: TableGrid?
    /// Whether the page was read a block at a time, as no reply for the whole could be used.
    public var fellBack: Bool
    /// Whether no reply could be parsed, so that the page's content is missing.
    public var hasError: Bool

    /// Creates a page, as for a preview or a test. A nil `markdown` is that of the blocks, or with none the text.
    public init(
        text: String = "", bounds: Box, markdown: String? = nil, blocks: [Block] = [], table: TableGrid? = nil,
        fellBack: Bool = false, hasError: Bool = false, stopReason: Generation.StopReason = .endOfSequence
    ) {
        (self.bounds, self.blocks, self.table, self.fellBack, self.hasError) = (
            bounds, blocks, table, fellBack, hasError
        )
        self.markdown = markdown ?? (blocks.isEmpty ? text : blocks.map(\.markdown).asParagraphs)
        (generation.text, generation.stopReason) = (text, stopReason)
    }

    /// Returns a property of the reply.
    public subscript<Value>(dynamicMember path: KeyPath<Generation, Value>) -> Value { generation[keyPath: path] }
}

extension OCRPage {
    /// Joins the replies for a picture's parts. The text is that of the first.
    init(_ replies: [Generation], of picture: RGBImage, markdown: String = "") {
        let bounds = Box(left: 0, top: 0, right: Double(picture.width), bottom: Double(picture.height))
        self.init(text: replies.first?.text ?? "", bounds: bounds, markdown: markdown)
        if replies.count == 1 { generation.cachedTokens = replies[0].cachedTokens }
        for reply in replies {
            if generation.stopReason == .endOfSequence || reply.stopReason == .cancelled {
                generation.stopReason = reply.stopReason
            }
            generation.tokens += reply.tokens
            generation.steps += reply.steps
            generation.promptTokens += reply.promptTokens
            generation.promptDuration += reply.promptDuration
            generation.decodeDuration += reply.decodeDuration
        }
    }
}

extension [String] {
    /// The texts that are not empty, with a blank line between them.
    var asParagraphs: String { filter { !$0.isEmpty }.joined(separator: "\n\n") }
}
