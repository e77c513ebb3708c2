/// What a model is asked about a page.
public enum OCRInstruction: Sendable {
    /// The bundle's default prompt.
    case standard
    /// One of the bundle's named prompts, such as "layout" or "table".
    case task(String)
    /// A prompt of your own.
    case prompt(String)

    /// Whether the answer is about the page as a whole, which then cannot be read in strips.
    fileprivate var describesPage: Bool {
        if case .task(let name) = self { ["layout", "table"].contains(name) } else { false }
    }
}

extension ModelBundle {
    /// Reads the text in a picture. A stop reason other than `endOfSequence` means that it was cut short.
    /// - Parameters:
    ///   - picture: It is scaled to a size that the bundle takes. A long one, such as a receipt, is read in strips.
    ///   - instruction: What to ask about it.
    ///   - maxTokens: Nil is the instruction's own limit, or else the context.
    /// - Returns: The reply.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func ocr(_ picture: RGBImage, instruction: OCRInstruction = .standard, maxTokens: Int? = nil) async throws
        -> Generation
    {
        try await streamOCR(picture, instruction: instruction, maxTokens: maxTokens).wholeResult()
    }

    /// Streams the text in a picture. Of a long picture, each strip's text comes as one piece.
    public func streamOCR(_ picture: RGBImage, instruction: OCRInstruction = .standard, maxTokens: Int? = nil)
        -> TextStream
    {
        TextStream { [self] emit in
            let recipe = try manifest.recipe(VisionRecipe.self, to: "read pictures")
            let asked = try recipe.ocr.choose(instruction)
            let options = GenerationOptions(maxTokens: maxTokens ?? asked.maxTokens)
            let strips = instruction.describesPage ? [] : Strip.cut(picture, readableLength: recipe.readableLength)
            guard strips.count > 1 else {
                return try await reply(
                    to: encode(picture, asking: asked.instruction, recipe), options: options, emit: emit)
            }
            return try await read(strips, of: picture, emit: emit) {
                try await reply(to: encode($0, asking: asked.instruction, recipe), options: options)
            }
        }
    }

    /// Reads each strip with `readOne`, and joins the replies.
    private func read(
        _ strips: [Strip], of picture: RGBImage, emit: (String) -> Void, readOne: (RGBImage) async throws -> Generation
    ) async throws -> Generation {
        var whole = Generation()
        whole.stopReason = .endOfSequence
        for strip in strips where whole.stopReason != .cancelled {
            let part = try picture.cropped(columns: strip.columns, rows: strip.rows)
            let level = luma(of: part.rgb, at: 0)
            let isBlank = stride(from: 0, to: part.rgb.count, by: 3).allSatisfy { luma(of: part.rgb, at: $0) == level }
            // A model would make something up for a blank strip. Of a blank page, the last is read.
            if isBlank && (whole.promptTokens > 0 || strip != strips.last) { continue }
            let reply = try await readOne(part)
            var text = strip.placingBoxes(in: reply.text.trimmed, on: picture)
            if strip.overlaps { text = Strip.withoutOverlap(text, after: whole.text) }
            if !text.isEmpty {
                let piece = (whole.text.isEmpty ? "" : "\n") + text
                whole.text += piece
                emit(piece)
            }
            if whole.stopReason == .endOfSequence || reply.stopReason == .cancelled {
                whole.stopReason = reply.stopReason
            }
            whole.tokens += reply.tokens
            whole.promptTokens += reply.promptTokens
            whole.promptDuration += reply.promptDuration
            whole.decodeDuration += reply.decodeDuration
        }
        return whole
    }

    private func encode(_ picture: RGBImage, asking text: String, _ recipe: VisionRecipe) throws -> EncodedPrompt {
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
