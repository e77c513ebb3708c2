import CoreMill
import Foundation
import Observation

/// A source of live sound.
@MainActor
protocol Microphone {
    func start(feeding live: LiveTranscription) async throws
    func stop()
}

/// Speech to text, as it is spoken.
@MainActor
@Observable
final class Dictation {
    /// What is final.
    private(set) var text = ""
    /// What follows, and may still change.
    private(set) var partial = ""
    private(set) var isListening = false
    private(set) var errorMessage: String?
    private let library: Library
    private let microphone: any Microphone
    private var live: LiveTranscription?

    init(library: Library, microphone: any Microphone) {
        self.library = library
        self.microphone = microphone
    }

    /// Whether ``stop()`` would do anything. It does not while the model loads.
    var canStop: Bool { live != nil }

    /// Listens until ``stop()``, and returns when the last words are in ``text``.
    func listen(options: Transcript.Options = .init()) async {
        guard !isListening else { return }
        isListening = true
        errorMessage = nil
        do {
            let live = try await library.bundle("speech").listen(options: options)
            try await microphone.start(feeding: live)
            self.live = live
            for try await update in live {
                text = ([text] + update.segments.map(\.text)).joined(separator: " ").trimmingCharacters(
                    in: .whitespaces)
                partial = update.partial
            }
        } catch {
            errorMessage = error.localizedDescription
        }
        microphone.stop()
        live = nil
        isListening = false
    }

    func stop() async {
        microphone.stop()
        _ = try? await live?.finish()  // an error also ends the updates, and is shown from there
    }
}
