/// A token that is cut out of a text before the model sees it.
struct AddedToken: Sendable {
    let id: Int
    let text: String
    let isSpecial: Bool
    /// Whether it is looked for in the normalized text, and how it is spelled where it is looked for.
    let isNormalized: Bool
    let spelling: Scalars
    /// Whether it counts only where no letter or digit touches it.
    let isWholeWord: Bool
    let takesSpaceBefore: Bool
    let takesSpaceAfter: Bool
}

/// An added token at a place in a text.
struct PlacedToken {
    let id: Int
    let range: Range<Int>
}

/// The added tokens of a tokenizer, and the search for them.
struct AddedTokens: Sendable {
    private(set) var byID: [Int: AddedToken] = [:]
    private var ids: [[UInt8]: Int] = [:]
    private var raw = TokenTrie([])
    private var normalized = TokenTrie([])

    /// Reads the file's list. As in `tokenizers`, a token has the model's id for it or else the next free one.
    init(_ listed: [JSONValue], vocabulary: Vocabulary, normalizers: [Normalizer]) throws {
        var nextID = vocabulary.count
        for json in listed {
            let settings = TokenizerComponent(stage: "added token", json: json)
            let text = try settings.text("content")
            guard !text.isEmpty else { continue }
            let known = id(of: text) ?? vocabulary.id(of: text)
            let id = known ?? nextID
            if known == nil { nextID += 1 }
            let isNormalized = try settings.flag("normalized")
            ids[Array(text.utf8)] = id
            byID[id] = try AddedToken(
                id: id, text: text, isSpecial: settings.flag("special"), isNormalized: isNormalized,
                spelling: isNormalized ? normalizers.apply(to: text.scalars) : text.scalars,
                isWholeWord: settings.flag("single_word"), takesSpaceBefore: settings.flag("lstrip"),
                takesSpaceAfter: settings.flag("rstrip"))
        }
        let tokens = all
        raw = TokenTrie(tokens.filter { !$0.isNormalized })
        normalized = TokenTrie(tokens.filter(\.isNormalized))
    }

    /// All of them, in the order of their ids.
    var all: [AddedToken] { byID.values.sorted { $0.id < $1.id } }

    func id(of text: String) -> Int? { ids[Array(text.utf8)] }

    /// Finds the tokens in a text as it was given, or in a normalized one. Those of `placed` are taken as found.
    func find(in text: Scalars, isNormalized: Bool, hiding hidden: HiddenTokens, placed: [PlacedToken] = [])
        -> [PlacedToken]
    {
        func isWordPart(_ index: Int) -> Bool {
            text.indices.contains(index) && ScalarTraits.of(text[index]).isWordPart
        }

        var found: [PlacedToken] = []
        var start = text.startIndex
        func search(upTo end: Int) {
            (isNormalized ? normalized : raw).matches(in: text[start..<end], hiding: hidden) { match in
                let isTouched = isWordPart(match.range.lowerBound - 1) || isWordPart(match.range.upperBound)
                if !isTouched || byID[match.id]?.isWholeWord == false { found.append(match) }
            }
        }
        for token in placed {
            search(upTo: token.range.lowerBound)
            found.append(token)
            start = token.range.upperBound
        }
        search(upTo: text.endIndex)
        return found
    }

    /// Appends the id of each token that was found, and has `gap` encode what is left between them.
    func split(
        _ text: Scalars, at found: [PlacedToken], into ids: inout [Int], gap: (Range<Int>, inout [Int]) throws -> Void
    ) rethrows {
        var done = text.startIndex
        for match in found {
            var start = match.range.lowerBound
            var end = match.range.upperBound
            if byID[match.id]?.takesSpaceBefore == true {
                start = start > done ? text[done..<start].trimmedAtEnd.endIndex : done
            }
            if byID[match.id]?.takesSpaceAfter == true { end = text[end...].trimmedAtStart.startIndex }
            if done < start { try gap(done..<start, &ids) }
            if start < end { ids.append(match.id) }
            done = end
        }
        if done < text.endIndex { try gap(done..<text.endIndex, &ids) }
    }
}

/// Finds the leftmost, and then longest, of some tokens.
private struct TokenTrie: Sendable {
    /// From a node and a scalar to the next node. The root is 0.
    private var edges: PairTable
    /// For each node, the id of the token that ends there.
    private var ends: [Int?] = [nil]

    init(_ tokens: [AddedToken]) {
        edges = PairTable(capacity: tokens.reduce(0) { $0 + $1.spelling.count })
        for token in tokens {
            var node = 0
            for scalar in token.spelling {
                if edges[node, Int(scalar.value)] == nil {
                    edges.store((ends.count, 0), for: node, Int(scalar.value))
                    ends.append(nil)
                }
                node = edges[node, Int(scalar.value)]?.0 ?? 0
            }
            ends[node] = ends[node] ?? token.id
        }
    }

    func matches(in text: Scalars, hiding hidden: HiddenTokens, found: (PlacedToken) -> Void) {
        var start = text.startIndex
        while start < text.endIndex && ends.count > 1 {
            var longest: PlacedToken?
            var node = 0
            var end = start
            while end < text.endIndex, let (next, _) = edges[node, Int(text[end].value)] {
                node = next
                end += 1
                if let id = hidden.visible(ends[node]) { longest = PlacedToken(id: id, range: start..<end) }
            }
            longest.map(found)
            start = longest?.range.upperBound ?? start + 1
        }
    }
}
