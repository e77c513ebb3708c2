/// What a model is asked about a page.
public enum OCRInstruction: Sendable, Codable {
    /// The bundle's default prompt.
    case standard
    /// One of the bundle's named prompts, such as "layout" or "table".
    case task(String)
    /// A prompt of your own.
    case prompt(String)

    /// The task that this stands for with Surya.
    fileprivate var taskName: String? {
        switch self {
        case .standard: "page"
        case .task(let name): name
        case .prompt: nil
        }
    }
}

extension ModelBundle {
    /// Reads the text in a picture. A stop reason other than `endOfSequence` means that it was cut short.
    /// - Parameters:
    ///   - picture: It is scaled to a size that the bundle takes. A long one, such as a receipt, is read in strips.
    ///   - instruction: What to ask about it.
    ///   - maxTokens: Nil is the instruction's own limit, or else the context.
    /// - Returns: The reply. With Surya, it also has the page's blocks or the table's cells.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func ocr(_ picture: RGBImage, instruction: OCRInstruction = .standard, maxTokens: Int? = nil) async throws
        -> OCRPage
    {
        let page = try await read(picture, instruction, maxTokens: maxTokens) { _ in }
        if page.stopReason == .cancelled { throw CancellationError() }
        return page
    }

    /// Streams the text in a picture. A strip of a long picture comes as one piece, and so does a task of Surya's.
    public func streamOCR(_ picture: RGBImage, instruction: OCRInstruction = .standard, maxTokens: Int? = nil)
        -> TextStream
    {
        TextStream { [self] emit in try await read(picture, instruction, maxTokens: maxTokens, emit: emit).generation }
    }

    private func read(
        _ picture: RGBImage, _ instruction: OCRInstruction, maxTokens: Int?, emit: @Sendable (String) -> Void
    ) async throws -> OCRPage {
        let recipe = try manifest.recipe(VisionRecipe.self, to: "read pictures")
        let asked = try recipe.ocr.choose(instruction)
        func readOne(_ picture: RGBImage, emit: @Sendable (String) -> Void) async throws -> OCRPage {
            guard let rules = recipe.ocr.blocks, let task = instruction.taskName else {
                let options = GenerationOptions(maxTokens: maxTokens ?? asked.maxTokens)
                let prompt = try encode(picture, asking: asked.instruction, recipe)
                let reply = try await reply(to: prompt, options: options, emit: emit)
                return OCRPage([reply], of: picture, markdown: reply.text)
            }
            let reader = PageReader(tasks: recipe.ocr.tasks, rules: rules, maxTokens: maxTokens) {
                try await self.reply(to: self.encode($0, asking: $1, recipe), options: $2)
            }
            let page = try await reader.read(picture, task: task)
            if !page.text.isEmpty { emit(page.text) }
            return page
        }

        let describesPage = ["layout", "table"].contains(instruction.taskName)
        let strips = describesPage ? [] : Strip.cut(picture, readableLength: recipe.readableLength)
        guard strips.count > 1 else { return try await readOne(picture, emit: emit) }
        return try await read(strips, of: picture, emit: emit) { try await readOne($0) { _ in } }
    }

    /// Reads each strip with `readOne`, and joins the results.
    private func read(
        _ strips: [Strip], of picture: RGBImage, emit: (String) -> Void, readOne: (RGBImage) async throws -> OCRPage
    ) async throws -> OCRPage {
        var (parts, blocks, whole) = ([OCRPage](), [OCRPage.Block](), "")
        for strip in strips where parts.last?.stopReason != .cancelled {
            let part = try picture.cropped(columns: strip.columns, rows: strip.rows)
            let level = luma(of: part.rgb, at: 0)
            let isBlank = stride(from: 0, to: part.rgb.count, by: 3).allSatisfy { luma(of: part.rgb, at: $0) == level }
            // A model would make something up for a blank strip. Of a blank page, the last is read.
            if isBlank && (!parts.isEmpty || strip != strips.last) { continue }
            let reply = try await readOne(part)
            parts.append(reply)
            blocks += strip.placing(reply.blocks, after: blocks)
            var text = strip.placingBoxes(in: reply.text.trimmed, on: picture)
            if strip.overlaps { text = Strip.withoutOverlap(text, after: whole) }
            if !text.isEmpty {
                let piece = (whole.isEmpty ? "" : "\n") + text
                whole += piece
                emit(piece)
            }
        }
        let isPlain = parts.allSatisfy { $0.markdown == $0.text }
        let markdown = isPlain ? [whole] : blocks.isEmpty ? parts.map(\.markdown) : blocks.map(\.markdown)
        var page = OCRPage(parts.map(\.generation), of: picture, markdown: markdown.asParagraphs)
        (page.generation.text, page.blocks) = (whole, blocks)
        (page.fellBack, page.hasError) = (parts.contains(where: \.fellBack), parts.contains(where: \.hasError))
        return page
    }

    private func encode(_ picture: RGBImage, asking text: String, _ recipe: VisionRecipe) throws -> EncodedPrompt {
        var picture = picture
        if case .grid(let grid) = recipe.cut, grid.fixedSize == nil, let resize = recipe.ocr.resize {
            picture = try resize.applied(to: picture)
        }
        guard case .grid(let grid) = recipe.cut, manifest.text.chatTemplate == nil else {
            var prompt = try generator.encode(.messages([.user(text, pictures: [picture])]), options: .init())
            prompt.reply = .text
            return prompt
        }
        let tokenizer = try neededTokenizer()
        let turn = grid.turn.filled(["content": tokenizer.decode(recipe.framedPlaceholder) + "{text}"])
        let ids = generator.withOneStart(try tokenizer.encode(template: turn, ["text": text]))
        return try EncodedPrompt(ids: ids, reply: .text).showing([picture], to: manifest, tokenizer)
    }
}

extension VisionRecipe.Instructions {
    fileprivate func choose(_ instruction: OCRInstruction) throws -> VisionRecipe.Instruction {
        switch instruction {
        case .standard: return self.default
        case .prompt(let text): return .init(instruction: text, maxTokens: nil)
        case .task(let name):
            if let known = tasks[name] { return known }
            throw CoreMillError.invalidInput("There is no task \(name). Choose from \(tasks.keys.sorted()).")
        }
    }
}
