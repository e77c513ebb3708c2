import Foundation

/// Reads a page as Surya's client does: asks again after a loop, falls back to the layout, and drops blank blocks.
struct PageReader {
    /// Ends a reply that has long been repeating itself.
    struct Stuck: Error {}

    private static let longestPeriod = 250
    private static let stuckTokens = 2048
    private static let looseEnd = 50  // characters after a loop that do not hide it
    private static let margin = 4  // pixels around a block
    private static let spareTokens = 100  // beyond a block's count

    let tasks: [String: VisionRecipe.Instruction]
    let rules: BlockRules
    /// Replaces each task's own limit.
    var maxTokens: Int?
    /// Runs the model on a picture and an instruction.
    let ask: (RGBImage, String, GenerationOptions) async throws -> Generation

    /// Reads a page for one of the four tasks.
    func read(_ picture: RGBImage, task: String) async throws -> OCRPage {
        if task == "layout" { return try await layout(of: picture) }
        if task == "page" {
            if let page = try await whole(picture) { return page }
            return try await byBlocks(picture)
        }
        let reply = try await reply(to: task, about: picture)
        var page = OCRPage([reply], of: picture)
        if task == "table" {
            page.table = .init(parsing: reply.text, on: picture)
            page.hasError = page.table == nil
        } else {
            page.markdown = Markup(parsing: reply.text.withoutFence).markdown
        }
        return page
    }

    /// Whether a text ends in repeats of one run of characters. The shorter the run, the more repeats it takes.
    private static func endsInLoop(_ text: Scalars) -> Bool {
        (1...longestPeriod).contains { repeats(text, every: $0, over: $0 * (5 + 12 / $0)) }
    }

    private static func repeats<Value: Equatable>(_ values: ArraySlice<Value>, every period: Int, over count: Int)
        -> Bool
    {
        values.count >= count && values.suffix(count).dropFirst(period) == values.suffix(count).dropLast(period)
    }

    /// Whether a reply has long been repeating itself. `endsInLoop` would also stop one in a row of empty cells.
    private static func isStuck(_ tokens: [Int]) -> Bool {
        tokens.count.isMultiple(of: 64)
            && (1...longestPeriod).contains { repeats(tokens[...], every: $0, over: stuckTokens) }
    }

    /// Returns the first reply that does not loop, or else the last. For a page, that one throws if it is stuck.
    private func reply(to task: String, about picture: RGBImage, atMost most: Int? = nil) async throws -> Generation {
        guard let own = tasks[task] else { throw CoreMillError.damagedBundle("The recipe has no task \(task).") }
        func options(attempt: Int, stopsWhenStuck: Bool) -> GenerationOptions {
            var options = GenerationOptions(maxTokens: [maxTokens ?? own.maxTokens, most].compactMap(\.self).min())
            options.logprobs = 0
            if attempt > 0 {
                (options.temperature, options.topP) = (rules.temperatures[attempt - 1], rules.topP)
                options.seed = UInt64(attempt)
            }
            if stopsWhenStuck { options.logitProcessors = [{ _, tokens in if Self.isStuck(tokens) { throw Stuck() } }] }
            return options
        }
        for attempt in rules.temperatures.indices {
            do {
                let reply = try await ask(picture, own.instruction, options(attempt: attempt, stopsWhenStuck: true))
                let text = reply.text.scalars
                let loops = Self.endsInLoop(text) || Self.endsInLoop(text.dropLast(Self.looseEnd))
                if !loops || reply.stopReason == .cancelled { return reply }
            } catch is Stuck {}
        }
        // Only a page has something to fall back to, so any other task's last reply runs to its end.
        let last = options(attempt: rules.temperatures.count, stopsWhenStuck: task == "page")
        return try await ask(picture, own.instruction, last)
    }

    /// Numbers a reply's blocks, and drops the text that the model made up for blank paper.
    private func inked(_ blocks: [OCRPage.Block], from reply: Generation, on picture: RGBImage, margin: Int) throws
        -> [OCRPage.Block]
    {
        let confidence = reply.confidence
        return try blocks.enumerated().compactMap { order, block in
            var block = block
            (block.readingOrder, block.confidence) = (order, confidence)
            let isText = rules.textLabels.contains(block.label)
            return try isText && picture.cropped(to: block.box, margin: margin).isBlank ? nil : block
        }
    }

    private func whole(_ picture: RGBImage) async throws -> OCRPage? {
        let reply: Generation
        do { reply = try await self.reply(to: "page", about: picture) } catch is Stuck { return nil }
        let fails = Self.endsInLoop(reply.text.scalars) || reply.text.isEmpty && !picture.isBlank
        if fails && reply.stopReason != .cancelled { return nil }
        let root = Markup(parsing: reply.text.withoutFence)
        let found = rules.blocks(ofPage: root, on: picture)
        var page = OCRPage([reply], of: picture)
        page.blocks = try inked(found, from: reply, on: picture, margin: Self.margin)
        page.markdown = found.isEmpty ? root.markdown : page.blocks.map(\.markdown).asParagraphs
        return page
    }

    private func layout(of picture: RGBImage) async throws -> OCRPage {
        let reply = try await reply(to: "layout", about: picture)
        let found = rules.blocks(ofLayout: reply.text, on: picture)
        var page = OCRPage([reply], of: picture)
        (page.blocks, page.hasError) = (try inked(found ?? [], from: reply, on: picture, margin: 0), found == nil)
        for index in page.blocks.indices { page.blocks[index].readingOrder = index }
        return page
    }

    private func byBlocks(_ picture: RGBImage) async throws -> OCRPage {
        let layout = try await layout(of: picture)
        var (replies, blocks) = ([layout.generation], [OCRPage.Block]())
        for var block in layout.blocks where replies.last?.stopReason != .cancelled {
            block.confidence = 1
            if !block.isSkipped {
                let crop = try picture.cropped(to: block.box, margin: Self.margin)
                let reply = try await reply(
                    to: "block", about: crop, atMost: min(block.count, 1 << 30) + Self.spareTokens)
                replies.append(reply)
                (block.html, block.confidence) = (reply.text.withoutFence, reply.confidence)
                (block.markdown, block.hasError) = (
                    Markup(parsing: block.html).markdown, Self.endsInLoop(reply.text.scalars)
                )
            }
            blocks.append(block)
        }
        var page = OCRPage(replies, of: picture, markdown: blocks.map(\.markdown).asParagraphs)
        page.generation.text = blocks.map { $0.div(on: picture) }.joined()
        (page.blocks, page.fellBack, page.hasError) = (blocks, true, layout.hasError)
        return page
    }
}

extension Generation {
    /// The mean probability of the tokens before the end token.
    fileprivate var confidence: Double {
        let written = logprobs.dropLast(stopReason == .endOfSequence ? 1 : 0)
        return written.isEmpty ? 1 : written.reduce(0) { $0 + exp($1.logprob) } / Double(written.count)
    }
}

extension RGBImage {
    /// Whether the picture is nearly all white, or of one colour.
    fileprivate var isBlank: Bool {
        var (white, sums, squares) = (0, SIMD3<Double>.zero, SIMD3<Double>.zero)
        for start in stride(from: 0, to: rgb.count, by: 3) {
            let colour = SIMD3(Double(rgb[start]), Double(rgb[start + 1]), Double(rgb[start + 2]))
            if colour.min() >= 245 { white += 1 }
            sums += colour
            squares += colour * colour
        }
        let count = Double(width * height)
        let mean = sums / count
        return Double(white) / count > 0.99 || (squares / count - mean * mean).max() < 8 * 8
    }

    /// Returns a box's part of the picture, or one pixel if it has none.
    fileprivate func cropped(to box: OCRPage.Box, margin: Int) throws -> RGBImage {
        func span(_ low: Double, _ high: Double, within side: Int) -> Range<Int>? {
            let (low, high) = (Int(min(max(low, -1e9), 1e9)), Int(min(max(high, -1e9), 1e9)))
            let (start, end) = (max(0, low - margin), min(side, high + margin))
            return start < end ? start..<end : nil
        }
        guard let columns = span(box.left, box.right, within: width),
            let rows = span(box.top, box.bottom, within: height)
        else { return try cropped(columns: 0..<1, rows: 0..<1) }
        return try cropped(columns: columns, rows: rows)
    }
}
