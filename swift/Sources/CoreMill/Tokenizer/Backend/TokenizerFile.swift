import Foundation

/// What a `tokenizer.json` holds: its vocabulary and model, and its other members as JSON.
struct TokenizerFile {
    /// Where a long list starts, and how many items it has at most.
    private typealias List = (cursor: JSONCursor, capacity: Int)

    let vocabulary: Vocabulary
    let model: any WordModel
    let settings: JSONValue

    init(_ bytes: UnsafeRawBufferPointer) throws {
        var members: [(key: String, value: JSONValue)] = []
        var modelMembers: [(key: String, value: JSONValue)] = []
        var lists: [String: List] = [:]
        var cursor = JSONCursor(bytes)
        try cursor.members { key, cursor in
            guard key == "model" else { return members.append((key, try cursor.value())) }
            // The lists are read afterwards, as what they mean depends on members that may follow them.
            try cursor.members { key, cursor in
                guard key == "vocab" || key == "merges" else { return modelMembers.append((key, try cursor.value())) }
                let start = cursor
                lists[key] = (start, try cursor.skipList())
            }
        }
        try cursor.expectEnd()
        settings = .object(members)

        let described = TokenizerComponent(stage: "model", json: .object(modelMembers))
        guard var tokens = lists["vocab"] else { throw described.malformed("vocab") }
        let isScored = tokens.cursor.isAt("[")
        vocabulary = try Vocabulary(reading: &tokens.cursor, capacity: tokens.capacity)
        let likelyType = Self.type(of: described, hasMerges: lists["merges"] != nil, isScored: isScored)
        switch try described.text("type", or: likelyType) {
        case "BPE":
            guard var merges = lists["merges"] else { throw described.malformed("merges") }
            model = try BytePairModel(described, vocabulary, merges: &merges.cursor, capacity: merges.capacity)
        case "Unigram": model = try UnigramModel(described, vocabulary)
        case "WordPiece": model = try WordPieceModel(described, vocabulary)
        case "WordLevel": model = try WordLevelModel(described, vocabulary)
        default: throw described.unsupported
        }
    }

    /// Tells a model's type from its members, as older files do not state it.
    private static func type(of model: TokenizerComponent, hasMerges: Bool, isScored: Bool) -> String {
        if hasMerges { return "BPE" }
        if isScored { return "Unigram" }
        return model.has("max_input_chars_per_word") ? "WordPiece" : "WordLevel"
    }
}
