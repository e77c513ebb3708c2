import Foundation
import Hub

/// The tokens that give a conversation its structure. They are tokens where a template wrote them, and text elsewhere.
///
/// It works on bytes: to `String`, a mark that an accent follows is another character, but not to a tokenizer.
struct Marks {
    /// A noncharacter. With "0" it breaks up a look-alike while a template is rendered, and with "1" it is itself.
    private static let escape = Array("\u{10fffe}".utf8)
    private static let (gap, itself) = (UInt8(ascii: "0"), UInt8(ascii: "1"))

    private let byFirstByte: [UInt8: [[UInt8]]]

    init(_ texts: some Sequence<String>) {
        let longestFirst = texts.map { Array($0.utf8) }.filter { !$0.isEmpty }.sorted { $0.count > $1.count }
        byFirstByte = Dictionary(grouping: longestFirst) { $0[0] }
    }

    private func mark(atStartOf bytes: ArraySlice<UInt8>) -> [UInt8]? {
        bytes.first.flatMap { byFirstByte[$0] }?.first { bytes.starts(with: $0) }
    }

    /// A user's text, with each look-alike broken up, but for those `allowed`.
    func guarded(_ text: String, allowing allowed: [String] = []) -> String {
        var (rest, result) = (Array(text.utf8)[...], [UInt8]())
        while let first = rest.first {
            let character = rest.prefix(max(1, (~first).leadingZeroBitCount))
            result += character
            if rest.starts(with: Self.escape) { result.append(Self.itself) }
            if let mark = mark(atStartOf: rest), !allowed.contains(where: { $0.utf8.elementsEqual(mark) }) {
                result += Self.escape + [Self.gap]
            }
            rest = rest.dropFirst(character.count)
        }
        return String(decoding: result, as: UTF8.self)
    }

    /// A rendered template as it was before it was guarded, with `prefix` before each mark that the template wrote.
    func unguarded(_ rendered: String, prefix: String = "") -> (text: String, marks: Int) {
        var (rest, text, count) = (Array(rendered.utf8)[...], [UInt8](), 0)
        while let first = rest.first {
            if rest.starts(with: Self.escape) {
                if rest.dropFirst(4).first == Self.itself { text += Self.escape }
                rest = rest.dropFirst(5)
            } else if let mark = mark(atStartOf: rest),
                !rest.dropFirst(mark.count).starts(with: Self.escape + [Self.gap])
            {
                text += prefix.utf8 + mark
                (rest, count) = (rest.dropFirst(mark.count), count + 1)
            } else {
                text.append(first)
                rest = rest.dropFirst()
            }
        }
        return (String(decoding: text, as: UTF8.self), count)
    }
}

extension Config {
    fileprivate func with(_ members: [BinaryDistinctString: Config]) -> Config {
        Config(dictionary(or: [:]).merging(members) { $1 })
    }

    /// A tokenizer's data, in which `marks` start with `prefix`, and no normalising or merging yields them.
    func renaming(_ marks: Set<BinaryDistinctString>, prefix: String) -> Config {
        func isMark(_ text: String) -> Bool { marks.contains(BinaryDistinctString(text)) }
        func renamed(_ value: Config) -> Config {
            value.string().flatMap { isMark($0) ? Config(prefix + $0) : nil } ?? value
        }

        let added = self["added_tokens"].array(or: []).map { token in
            guard isMark(token["content"].string() ?? "") else { return token }
            return token.with([
                "content": renamed(token["content"]), "normalized": Config(false), "single_word": Config(false),
            ])
        }
        var model = self["model"].dictionary(or: [:])
        model["unk_token"] = model["unk_token"].map(renamed)
        model["vocab"] = model["vocab"].map { vocabulary in
            if let scored = vocabulary.array() { return Config(scored.map { Config($0.array(or: []).map(renamed)) }) }
            var ids = vocabulary.dictionary(or: [:])
            for mark in marks { ids[BinaryDistinctString(prefix + mark.string)] = ids.removeValue(forKey: mark) }
            return Config(ids)
        }
        model["merges"] = model["merges"].map { merges in
            let kept = merges.array(or: []).filter { merge in
                let parts =
                    merge.string()?.components(separatedBy: " ") ?? merge.array(or: []).compactMap { $0.string() }
                return !(parts + [parts.joined()]).contains(where: isMark)
            }
            return Config(kept)
        }
        var data = with(["added_tokens": Config(added), "model": Config(model)]).dictionary(or: [:])
        data["post_processor"] = nil
        return Config(data)
    }
}
