// Uses each screen's model of the sample app, and prints what a user would see. It runs beside `Bundles`.

import CoreMill
import Foundation

/// Plays a file of float samples at 16 kHz.
struct Recording: Microphone {
    func start(feeding live: LiveTranscription) async throws {
        try live.feed(
            Data(contentsOf: URL(filePath: "speech.raw")).withUnsafeBytes { Array($0.bindMemory(to: Float.self)) })
    }

    func stop() {}
}

let library = Library(folder: URL(filePath: "Bundles"))

let dictation = Dictation(library: library, microphone: Recording())
let listening = Task { await dictation.listen() }
while !dictation.canStop && dictation.errorMessage == nil { try await Task.sleep(for: .milliseconds(20)) }
await dictation.stop()
await listening.value

let search = NoteSearch(library: library)
for note in ["Buy lemons.", "The ferry leaves at noon.", " ", "Call the dentist."] {
    search.draft = note
    await search.add()
}
search.question = "When does the boat depart?"
await search.search()

let check = DeviceCheck(library: library)
await check.run()

let lost = NoteSearch(library: Library(folder: URL(filePath: "Missing")))
lost.draft = "A note"
await lost.add()

let seen = [
    "dictation": [dictation.text, dictation.partial, dictation.errorMessage ?? ""],
    "notes": search.notes.map(\.text),
    "report": check.report.components(separatedBy: "\n"),
    "with no bundle": [lost.draft, lost.errorMessage ?? ""],
]
print(String(decoding: try JSONEncoder().encode(seen), as: UTF8.self))
