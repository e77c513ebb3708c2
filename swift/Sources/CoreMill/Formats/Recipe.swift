import Foundation

/// The constants that a pipeline needs beyond the ports' roles. docs/reference/bundle-format.md has their meanings.
protocol Recipe: Decodable, Sendable {
    /// The manifest's name for the pipeline.
    static var pipeline: String { get }
    /// The values of `kind` that this type reads.
    static var kinds: [String] { get }
}

extension Manifest {
    /// Decodes the recipe. `purpose` follows "cannot" in the error for a bundle of another pipeline.
    func recipe<Value: Recipe>(_: Value.Type, to purpose: String) throws -> Value {
        guard pipeline == Value.pipeline, let recipeJSON else { throw cannot(purpose) }
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        do {
            try decoder.decode(Tagged.self, from: recipeJSON).check(among: Value.kinds)
            return try decoder.decode(Value.self, from: recipeJSON)
        } catch DecodingError.keyNotFound(let key, _) where wasMigrated {
            throw CoreMillError.unsupported(
                "The \(pipeline) recipe has no \(key.stringValue), as in the bundles of coremill 0.1.0. "
                    + "Run `coremill upgrade` on the bundle.")
        } catch let error as DecodingError {
            throw CoreMillError.damagedBundle("The \(pipeline) recipe is not valid: \(error.place).")
        }
    }

    /// Makes the error for a task that this bundle lacks.
    func cannot(_ purpose: String) -> CoreMillError {
        if let routes, !routes.isEmpty {
            return .unsupported("This bundle cannot \(purpose) itself. Load one of its folders \(routes).")
        }
        return .unsupported(
            "This bundle cannot \(purpose): it holds \(source?.model ?? "a model") in the \(layout) layout.")
    }
}

/// The `kind` of a recipe, or of a part of one.
struct Tagged: Decodable {
    let kind: String

    /// Refuses a kind that a newer coremill wrote.
    func check(among known: [String]) throws {
        guard known.contains(kind) else {
            throw CoreMillError.unsupported(
                "A recipe is of the kind \(kind), which this CoreMill does not know. Upgrade CoreMill.")
        }
    }
}

/// Describes a package that has a plan for each input length in `windows`, and an input `valid` that is 0 in padding.
protocol WindowedRecipe: Decodable, Sendable {
    var windows: [Count] { get }
}

extension WindowedRecipe {
    /// Returns the smallest window that holds `length`, or else the largest.
    func window(for length: Int) -> Int {
        let sizes = windows.map(\.wrappedValue).sorted()
        return sizes.first { $0 >= length } ?? sizes.last ?? 1
    }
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
    /// Fills in each `{name}` of a recipe's template. Braces in the values stay as they are.
    func filled(_ values: [String: String]) -> String {
        replacingMatches(of: #"\{(\w+)\}"#) { values[$0[1]] ?? $0[0] }
    }
}
