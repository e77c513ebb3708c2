import CoreMill
import Foundation
import Observation

/// Notes, sorted by how near each is to a question.
@MainActor
@Observable
final class NoteSearch {
    struct Note: Identifiable {
        let id = UUID()
        let text: String
        let vector: [Float]
    }

    var draft = ""
    var question = ""
    private(set) var notes: [Note] = []
    private(set) var errorMessage: String?
    private let library: Library

    init(library: Library) { self.library = library }

    /// Embeds the draft, and puts it first.
    func add() async {
        let text = draft
        guard let vector = await embed(text) else { return }
        notes.insert(Note(text: text, vector: vector), at: 0)
        if draft == text { draft = "" }
    }

    /// Sorts the notes, nearest to the question first.
    func search() async {
        guard let wanted = await embed(question) else { return }
        let scored = notes.map { note in (note: note, cosine: zip(note.vector, wanted).map(*).reduce(0, +)) }
        notes = scored.sorted { $0.cosine > $1.cosine }.map(\.note)
    }

    private func embed(_ text: String) async -> [Float]? {
        guard !text.allSatisfy(\.isWhitespace) else { return nil }
        errorMessage = nil
        do {
            return try await library.bundle("search").embed(text, options: .init(normalizes: true)).vector
        } catch {
            errorMessage = error.localizedDescription
            return nil
        }
    }
}
