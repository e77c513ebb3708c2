import Foundation

/// The manifest's `settings`: what each task needs beyond the ports' roles. docs/bundle-format.md has their meanings.
struct Recipes: Decodable, Sendable {
    var vision: Stored<VisionRecipe>?
    var audio: Stored<AudioRecipe>?
    var router: Stored<RouterRecipe>?
    var speaker: Stored<SpeakerRecipe>?
    var codec: Stored<CodecRecipe>?
    var pitch: Stored<PitchRecipe>?
    var vocoder: Stored<VocoderRecipe>?
    var voice: Stored<VoiceRecipe>?
    var decide: Stored<DecideRecipe>?
    var embed: Stored<EmbedRecipe>?
}

extension Recipes {
    private struct Holder: Decodable {
        let settings: Recipes?
    }

    init(ofManifest json: Data) throws {
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        self = try decoder.decode(Holder.self, from: json).settings ?? Recipes()
    }
}

protocol Recipe: Decodable, Sendable {
    /// The values of `kind` that it reads.
    static var kinds: [String] { get }
}

/// Its component has a plan for each of `windows`, and an input `valid` that is 0 in padding.
protocol WindowedRecipe: Recipe {
    var windows: [Count] { get }
}

extension WindowedRecipe {
    /// The smallest that holds `length`, or else the largest.
    func window(for length: Int) -> Int {
        let sizes = windows.map(\.wrappedValue).sorted()
        return sizes.first { $0 >= length } ?? sizes.last ?? 1
    }
}

/// A recipe, or why it cannot be used. That is told only to the task that needs it.
struct Stored<Value: Recipe>: Decodable, Sendable {
    let result: Result<Value, CoreMillError>

    init(from decoder: any Decoder) {
        let name = decoder.codingPath.last?.stringValue ?? ""
        do {
            let kind = try decoder.kind
            guard Value.kinds.contains(kind) else {
                let message = "The \(name) recipe is of the kind \(kind), which this CoreMill does not know."
                result = .failure(.unsupported("\(message) Upgrade CoreMill."))
                return
            }
            result = .success(try Value(from: decoder))
        } catch DecodingError.keyNotFound(let key, _) {
            let cause = "The \(name) recipe has no \(key.stringValue), as in the bundles of coremill's first release."
            result = .failure(.unsupported("\(cause) Convert the model again."))
        } catch {
            result = .failure(.damagedBundle("A recipe is not valid: \((error as? DecodingError)?.place ?? name)."))
        }
    }
}

private struct Tagged: Decodable {
    let kind: String
}

extension Decoder {
    var kind: String { get throws { try Tagged(from: self).kind } }

    /// Refuses values with which later code would trap, or never end.
    func require(_ holds: Bool, _ rule: String) throws {
        guard holds else { throw DecodingError.dataCorrupted(.init(codingPath: codingPath, debugDescription: rule)) }
    }
}

/// A whole number from 1 to 2^18.
@propertyWrapper
struct Count: Decodable, Sendable {
    let wrappedValue: Int

    init(from decoder: any Decoder) throws {
        wrappedValue = try Int(from: decoder)
        try decoder.require((1...1 << 18).contains(wrappedValue), "it must be from 1 to 262144")
    }
}

/// A whole number from 0 to 2^31, such as an id.
@propertyWrapper
struct Whole: Decodable, Sendable {
    let wrappedValue: Int

    init(from decoder: any Decoder) throws {
        wrappedValue = try Int(from: decoder)
        try decoder.require((0...1 << 31).contains(wrappedValue), "it must not be negative, nor past 2^31")
    }
}

extension String {
    /// A recipe's template, with each `{name}` of `values` filled in. Braces in the values stay as they are.
    func filled(_ values: [String: String]) -> String {
        replacingMatches(of: #"\{(\w+)\}"#) { values[$0[1]] ?? $0[0] }
    }
}
