import Foundation

// Regular expressions that work on code points, as Python's do. Swift's own would join an accent with its letter.
extension String {
    private func matches(of pattern: String) -> [NSTextCheckingResult] {
        let expression = try? NSRegularExpression(pattern: pattern, options: .dotMatchesLineSeparators)
        return expression?.matches(in: self, range: NSRange(location: 0, length: utf16.count)) ?? []
    }

    func hasMatch(of pattern: String) -> Bool { !matches(of: pattern).isEmpty }

    /// The text before each match, with the match and its groups; and last, what follows the last match.
    func pieces(around pattern: String) -> [(before: String, groups: [String])] {
        let text = NSString(string: self)
        var start = 0
        let found = matches(of: pattern).map { match in
            defer { start = match.range.upperBound }
            let ranges = (0..<match.numberOfRanges).map(match.range(at:))
            let before = text.substring(with: NSRange(start..<match.range.location))
            return (before: before, groups: ranges.map { $0.location == NSNotFound ? "" : text.substring(with: $0) })
        }
        return found + [(text.substring(from: start), [])]
    }

    /// `replacement` gets the match, and then its groups.
    func replacingMatches(of pattern: String, with replacement: ([String]) -> String) -> String {
        pieces(around: pattern).map { $0.before + ($0.groups.isEmpty ? "" : replacement($0.groups)) }.joined()
    }

    var asPattern: String { NSRegularExpression.escapedPattern(for: self) }
    var trimmed: String { trimmingCharacters(in: .whitespacesAndNewlines) }
}
