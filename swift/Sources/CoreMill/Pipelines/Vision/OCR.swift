/// What a model is asked about a page.
public enum OCRInstruction: Sendable {
    /// The bundle's own choice.
    case standard
    /// One of the bundle's named prompts, such as "layout" or "table".
    case task(String)
    /// Your own words.
    case prompt(String)
}

extension ModelBundle {
    /// The text in a picture. A stop reason other than `endOfSequence` means that it was cut short.
    /// - Parameters:
    ///   - picture: It is scaled to a size that the bundle takes.
    ///   - instruction: What to ask about it.
    ///   - maxTokens: Nil is the instruction's own limit, or else the context.
    /// - Returns: The reply.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func ocr(_ picture: Picture, instruction: OCRInstruction = .standard, maxTokens: Int? = nil) async throws
        -> Generation
    {
        try await streamOCR(picture, instruction: instruction, maxTokens: maxTokens).wholeResult()
    }

    /// The text in a picture, as it comes.
    public func streamOCR(_ picture: Picture, instruction: OCRInstruction = .standard, maxTokens: Int? = nil)
        -> TextStream
    {
        stream { [self] in
            let recipe = try manifest.recipe(\.vision, to: "read pictures")
            let asked = try recipe.ocr.choose(instruction)
            return (
                try encode(picture, asking: asked.instruction, recipe), .init(maxTokens: maxTokens ?? asked.maxTokens)
            )
        }
    }

    private func encode(_ picture: Picture, asking text: String, _ recipe: VisionRecipe) throws -> EncodedPrompt {
        guard case .grid(let grid) = recipe.cut, manifest.text.chatTemplate == nil else {
            var prompt = try generator.encode(.messages([.user(text, pictures: [picture])]), options: .init())
            prompt.reply = .text
            return prompt
        }
        let tokenizer = try generator.neededTokenizer()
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
