import Foundation

/// A typed reply as it comes: each element is all of its JSON so far, with what is open closed.
///
/// A string grows, and a number or a key appears only once it is whole. To read a partial value as a Swift type, give
/// ``JSONValue/decode(as:)`` one whose properties are optional. It starts and stops as a ``TextStream`` does.
public struct ValueStream<Value: Decodable & Sendable>: AsyncSequence, Sendable {
    /// Gives the partial values, and last the whole one. It throws if the reply is cut short.
    public struct Iterator: AsyncIteratorProtocol {
        fileprivate let stream: TextStream
        fileprivate var events: AsyncThrowingStream<TextStream.Event, any Error>.Iterator
        fileprivate var text = ""
        fileprivate var latest: JSONValue?

        /// Waits until the value has changed.
        public mutating func next() async throws -> JSONValue? {
            while let event = try await events.next() {
                if case .toolResult = event { text = "" }
                guard case .text(let piece) = event else { continue }
                text += piece
                if let changed = note(JSONValue(partial: text)) { return changed }
            }
            return note(JSONValue(parsing: try await stream.result().wholeJSON()))
        }

        private mutating func note(_ value: JSONValue?) -> JSONValue? {
            guard let value, value != latest else { return nil }
            latest = value
            return value
        }
    }

    fileprivate let stream: TextStream

    /// Returns an iterator over the partial values. Only one task may read them.
    public func makeAsyncIterator() -> Iterator { Iterator(stream: stream, events: stream.events.makeAsyncIterator()) }

    /// Waits for the whole value.
    /// - Throws: ``CoreMillError/incomplete(partial:reason:)`` if the reply was cut short, as at the token limit.
    public func result() async throws -> Value {
        let json = try await stream.result().wholeJSON()
        do {
            if let value = (Value.self == JSONValue.self ? JSONValue(parsing: json) : nil) as? Value { return value }
            return try JSONDecoder().decode(Value.self, from: Data(json.utf8))
        } catch let error as DecodingError {
            throw CoreMillError.invalidInput(
                "The reply follows its schema, but is no \(Value.self): \(error.place). Make the schema fit the type.")
        }
    }

    /// Waits for the end, and gives the reply itself, with its tokens and times.
    public func generation() async throws -> Generation { try await stream.result() }

    /// Stops before the next step.
    public func cancel() { stream.cancel() }
}

extension Generation {
    /// Returns the text of a reply that was held to a schema, if the model ended it.
    fileprivate func wholeJSON() throws -> String {
        if stopReason == .endOfSequence { return text }
        if stopReason == .cancelled { throw CancellationError() }
        throw CoreMillError.incomplete(partial: JSONValue(partial: text), reason: stopReason)
    }
}

extension ValueStream {
    /// Starts a reply with `start`, under the options' schema or else the type's.
    fileprivate init(options: GenerationOptions, start: (GenerationOptions) -> TextStream) {
        var options = options
        do {
            options.jsonSchema = try options.jsonSchema ?? JSONSchema(for: Value.self)
            stream = start(options)
        } catch {
            stream = TextStream { _ in throw error }
        }
    }
}

extension ModelBundle {
    /// Generates a value. The reply is held to the options' schema, or else to the one that is derived from the type.
    /// - Throws: ``CoreMillError/incomplete(partial:reason:)`` if the reply was cut short, as at the token limit.
    public func generate<Value: Decodable & Sendable>(
        _ prompt: Prompt, as type: Value.Type, options: GenerationOptions = .init()
    ) async throws -> Value {
        try await stream(prompt, as: type, options: options).result()
    }

    /// Streams a value, as ``generate(_:as:options:)`` makes it.
    public func stream<Value>(_ prompt: Prompt, as type: Value.Type, options: GenerationOptions = .init())
        -> ValueStream<Value>
    {
        ValueStream(options: options) { stream(prompt, options: $0) }
    }
}

extension Chat {
    /// Sends the user's text, and returns a value, as ``ModelBundle/generate(_:as:options:)`` does.
    public func send<Value: Decodable & Sendable>(
        _ text: String, as type: Value.Type, options: GenerationOptions? = nil
    )
        async throws -> Value
    {
        try await stream(text, as: type, options: options).result()
    }

    /// Sends the user's text, and streams a value.
    public func stream<Value>(_ text: String, as type: Value.Type, options given: GenerationOptions? = nil)
        -> ValueStream<Value>
    {
        ValueStream(options: given.map(options.overridden) ?? options) { stream(text, options: $0) }
    }
}

extension JSONSchema {
    /// Checks that a reply can be held to this schema, without a model.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` with the keyword and the place that cannot be enforced.
    public func check() throws {
        var grammar = Grammar()
        let start = try grammar.add(schema: json)
        _ = try Recognizer(grammar, start: start)
    }
}
