import CoreMill
import SwiftUI

struct ChatScreen: View {
    let library: Library
    @State private var model: ChatViewModel?
    @State private var status = "Loading the model. The first time can take a minute."

    var body: some View {
        VStack {
            if let model { Conversation(model: model) } else { Text(status) }
        }
        .task {
            guard model == nil else { return }
            do {
                model = ChatViewModel(try await library.bundle("chat").makeChat())
            } catch {
                status = error.localizedDescription
            }
        }
    }
}

private struct Conversation: View {
    @Bindable var model: ChatViewModel

    var body: some View {
        VStack {
            List(model.entries) { Text($0.text).bold($0.role == .user) }
            Text(model.errorMessage ?? "")
            HStack {
                TextField("Message", text: $model.draft)
                Button("Send") { Task { await model.send() } }.disabled(!model.canSend)
                Button("Stop") { model.stop() }.disabled(!model.isReplying)
            }
        }
        .padding()
    }
}

struct DictationScreen: View {
    @State var model: Dictation

    var body: some View {
        VStack {
            ScrollView { Text(model.text) }
            Text(model.errorMessage ?? model.partial).italic()
            HStack {
                Button("Listen") { Task { await model.listen() } }.disabled(model.isListening)
                Button("Stop") { Task { await model.stop() } }.disabled(!model.canStop)
            }
        }
        .padding()
    }
}

struct SearchScreen: View {
    @State var model: NoteSearch

    var body: some View {
        VStack {
            TextField("Ask a question", text: $model.question).onSubmit { Task { await model.search() } }
            List(model.notes) { Text($0.text) }
            Text(model.errorMessage ?? "")
            TextField("Add a note", text: $model.draft).onSubmit { Task { await model.add() } }
        }
        .padding()
    }
}

struct CheckScreen: View {
    @State var model: DeviceCheck

    var body: some View {
        VStack {
            ScrollView { Text(model.report) }
            HStack {
                Button("Check this device") { Task { await model.run() } }.disabled(model.isRunning)
                ShareLink(item: model.report).disabled(model.isRunning || model.report.isEmpty)
            }
        }
        .padding()
    }
}
