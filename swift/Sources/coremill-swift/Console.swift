import Foundation

/// Prints text. Replies, names and messages come from outside, and a terminal would obey the control codes in them.
enum Console {
    /// Prints a result, with its control codes spelled out.
    static func say(_ text: String) { write(harmless(text), to: .standardOutput) }

    /// Prints a model's text: exactly into a pipe or a file, and with its control codes spelled out on a terminal.
    static func sayText(_ text: String) {
        write(isatty(STDOUT_FILENO) == 1 ? harmless(text) : text, to: .standardOutput)
    }

    /// Prints a line on standard error.
    static func note(_ text: String) { write(harmless(text) + "\n", to: .standardError) }

    private static func harmless(_ text: String) -> String {
        text.unicodeScalars.map { scalar in
            let isObeyed = scalar.properties.generalCategory == .control && scalar != "\n" && scalar != "\t"
            return isObeyed ? String(format: "\\u%04x", scalar.value) : String(scalar)
        }.joined()
    }

    private static func write(_ text: String, to file: FileHandle) { try? file.write(contentsOf: Data(text.utf8)) }
}
