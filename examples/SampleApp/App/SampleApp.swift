import SwiftUI

@main
struct SampleApp: App {
    @State private var library = Library(
        folder: (Bundle.main.resourceURL ?? .currentDirectory()).appending(path: "Bundles"))

    var body: some Scene {
        WindowGroup {
            TabView {
                Tab("Chat", systemImage: "bubble") { ChatScreen(library: library) }
                Tab("Dictate", systemImage: "mic") {
                    DictationScreen(model: Dictation(library: library, microphone: EngineMicrophone()))
                }
                Tab("Search", systemImage: "magnifyingglass") { SearchScreen(model: NoteSearch(library: library)) }
                Tab("Check", systemImage: "checkmark.seal") { CheckScreen(model: DeviceCheck(library: library)) }
            }
        }
    }
}
