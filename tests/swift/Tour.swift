// An app's use of a real model, from its download to its removal. `test_guide.py` builds it outside the checkout.

import CoreMill
import Foundation

struct Contact: Codable {
    let name: String
    let age: Int
}

struct Place: Codable {
    let city: String
}

let place = URL(filePath: CommandLine.arguments[2])
let (storage, file) = (place.appending(path: "storage"), place.appending(path: "chat"))
let repository = HubRepository("owner/name", endpoint: URL(string: CommandLine.arguments[1])!)

func report(_ name: String, _ value: some Encodable) throws { print(try JSONValue(encoding: [name: value])) }

@MainActor func useTheModel() async throws {
    let bundle = try await ModelBundle.load(repository, configuration: .init(storage: storage))
    let short = GenerationOptions(maxTokens: 40)
    let text = "Give the name and age as JSON: Ada is 36 years old."
    try report("contact", await bundle.generate(.message(text), as: Contact.self, options: short))

    let weather = try Tool(name: "weather", description: "Today's weather in a city.") { (place: Place) in
        "It is raining in \(place.city)."
    }
    let chat = bundle.makeChat(options: short)
    let answer = try await chat.send(
        "What is the weather in Oslo?", options: .init(tools: [weather], toolChoice: .required))
    try report("results", answer.toolResults.map(\.content))
    try report("answer", answer.text)

    try await chat.save(to: file)
    let steady = try await chat.send("Which city did I ask about?")
    await bundle.unload()
    let resumed = try await bundle.resumeChat(from: file, options: short).send("Which city did I ask about?")
    try report("replies", [steady, resumed])
}

let info = try await repository.info()
try report("download", info.downloadSize)
try report("capabilities", info.capabilities)
try report("kept before", FileManager.default.fileExists(atPath: storage.path))
try await useTheModel()
let stored = StoredBundle(repository, in: storage)
try report("sizes", [stored.size, stored.compiledSize])
try await stored.remove()
