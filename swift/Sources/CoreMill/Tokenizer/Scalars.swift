/// Text as code points. Marks are looked for in these, as `String` would join one with an accent that follows it.
typealias Scalars = ArraySlice<Unicode.Scalar>

extension String {
    var scalars: Scalars { Scalars(unicodeScalars) }
}

extension Unicode.Scalar {
    func isOne(of signs: String) -> Bool { signs.unicodeScalars.contains(self) }
}

extension Scalars {
    var string: String { String(String.UnicodeScalarView(self)) }
    var trimmedAtStart: Scalars { drop(while: \.properties.isWhitespace) }
    var trimmedAtEnd: Scalars { self[..<((lastIndex { !$0.properties.isWhitespace } ?? startIndex - 1) + 1)] }

    func hasPrefix(_ mark: String) -> Bool { starts(with: mark.unicodeScalars) }

    /// Drops `mark` from the start, if it is there.
    func dropping(_ mark: String) -> Scalars { hasPrefix(mark) ? dropFirst(mark.unicodeScalars.count) : self }

    /// Finds the first place where one of `marks` starts. None of them may be empty.
    func firstMark(of marks: [String]) -> (index: Int, mark: String)? {
        let openings = marks.compactMap(\.unicodeScalars.first)
        for index in indices where openings.contains(self[index]) {
            if let mark = marks.first(where: self[index...].hasPrefix) { return (index, mark) }
        }
        return nil
    }

    /// Returns where an ending starts that may grow into one of `marks`, or else the end.
    func index(ofPartial marks: [String]) -> Int {
        let longest = marks.map(\.unicodeScalars.count).max() ?? 0
        return indices.suffix(longest).first { start in
            marks.contains { $0.unicodeScalars.starts(with: self[start...]) }
        }
            ?? endIndex
    }
}
