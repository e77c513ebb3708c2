extension Grammar {
    /// Adds the rules for the JSON that a schema allows, and returns the first.
    ///
    /// The JSON is on one line, spaced as Python writes it, with its properties in the schema's order.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` with the keyword and the place that cannot be enforced.
    mutating func add(schema: JSONValue) throws -> Int {
        var compiler = SchemaCompiler(root: schema, grammar: self)
        let start = try compiler.compile()
        self = compiler.grammar
        return start
    }
}

/// Turns one schema into rules. It works through a list, so that no schema can overflow the stack.
private struct SchemaCompiler {
    /// A rule that is yet to be written.
    private struct Job {
        let rule: Int
        let schemas: [Subschema]
        /// The places of each `anyOf` and `oneOf` whose alternative is among `schemas`.
        let settled: Set<String>
    }

    private static let mostSubschemas = 50_000

    let root: JSONValue
    var grammar: Grammar
    private var known: [[Set<String>]: Int] = [:]
    private var jobs: [Job] = []

    init(root: JSONValue, grammar: Grammar) { (self.root, self.grammar) = (root, grammar) }

    mutating func compile() throws -> Int {
        let start = rule(for: [Subschema(root)])
        var visited = 0
        while let job = jobs.popLast() {
            let all = try Conjunction(job.schemas, root: root)
            visited += all.parts.count
            guard visited <= Self.mostSubschemas else {
                throw Subschema(root).refusal("it is too large: it unfolds to over \(Self.mostSubschemas) subschemas")
            }
            let alternatives = try alternatives(all, settled: job.settled)
            grammar.replace(job.rule, with: .choice(alternatives))
        }
        return start
    }

    /// Returns the rule for the values that all of `schemas` allow.
    private mutating func rule(for schemas: [Subschema], settled: Set<String> = []) -> Int {
        let key = [Set(schemas.map(\.path)), settled]
        if let rule = known[key] { return rule }
        let rule = grammar.add(.choice([]))
        known[key] = rule
        jobs.append(Job(rule: rule, schemas: schemas, settled: settled))
        return rule
    }

    private mutating func alternatives(_ all: Conjunction, settled: Set<String>) throws -> [Int] {
        for part in all.parts {
            for keyword in ["anyOf", "oneOf"] where part.json[keyword] != nil {
                let (place, branches) = ("\(part.path)/\(keyword)", part.branches(keyword))
                guard !settled.contains(place) else { continue }
                if keyword == "oneOf" { try requireExclusive(branches, of: part, within: all) }
                return branches.map { rule(for: all.parts + [$0], settled: settled.union([place])) }
            }
        }
        if let constants = all.constants {
            return [grammar.anyLiteral(try constants.filter { try allows($0, all) }.map(\.description))]
        }
        let types = all.types
        return JSONType.allCases.filter(types.contains).compactMap { type in
            switch type {
            case .null: return grammar.literal("null")
            case .boolean: return grammar.anyLiteral(["true", "false"])
            case .integer where types.contains(.number): return nil
            case .integer, .number: return grammar.add(.number(number(all, isInteger: type == .integer)))
            case .string:
                let (least, most) = all.range("minLength", "maxLength")
                return grammar.add(.string(StringRule(least: least, most: most)))
            case .array: return array(all)
            case .object: return object(all)
            }
        }
    }

    /// Returns whether a value of `enum` or `const` meets the keywords beside them.
    private func allows(_ value: JSONValue, _ all: Conjunction) throws -> Bool {
        let isWhole = value.numberValue.map { $0 == $0.rounded() } ?? false
        guard all.types.contains(isWhole ? .integer : JSONType(of: value)) else { return false }
        if let text = value.stringValue {
            let (least, most) = all.range("minLength", "maxLength")
            return text.unicodeScalars.count >= least && text.unicodeScalars.count <= most
        }
        for part in all.parts {
            for (keyword, isUpper, isExclusive) in Subschema.bounds {
                guard let number = value.numberValue, let bound = part.json[keyword]?.numberValue else { continue }
                if number == bound ? isExclusive : (number > bound) == isUpper { return false }
            }
            let inner = [
                "properties", "required", "additionalProperties", "items", "prefixItems", "minItems", "maxItems",
            ]
            if value.members != nil || value.items != nil, let keyword = inner.first(where: { part.json[$0] != nil }) {
                throw part.refusal("\(keyword) is not supported beside an enum or const of arrays or objects")
            }
        }
        return true
    }

    private func number(_ all: Conjunction, isInteger: Bool) -> NumberRule {
        var rule = NumberRule(isInteger: isInteger)
        for (keyword, isUpper, isExclusive) in Subschema.bounds {
            for bound in all.parts.compactMap({ $0.json[keyword] }) {
                rule.limit(to: bound, isUpper: isUpper, isExclusive: isExclusive)
            }
        }
        return rule
    }

    private mutating func prefixed(_ text: String, _ rules: Int...) -> Int {
        let prefix = text.isEmpty ? [] : [grammar.literal(text)]
        return grammar.add(.sequence(prefix + rules))
    }

    private mutating func array(_ all: Conjunction) -> Int {
        let items = all.parts.map(\.items)
        let count = max(1, items.map(\.leading.count).max() ?? 0)
        var elements = (0...count).map { index in
            let schemas = items.compactMap { index < $0.leading.count ? $0.leading[index] : $0.rest }
            return prefixed(index == 0 ? "" : ", ", rule(for: schemas))
        }
        let (rest, closing) = (elements.removeLast(), grammar.literal("]"))
        let (least, most) = all.range("minItems", "maxItems")
        let list = Grammar.List(leading: elements, rest: rest, closing: closing, least: least, most: most)
        return prefixed("[", grammar.add(.list(list)))
    }

    /// An object that lists its properties gets no others, unless `additionalProperties` allows them outright.
    private mutating func object(_ all: Conjunction) -> Int {
        let (properties, required) = (all.properties, Set(all.parts.flatMap(\.required)))
        let closing = grammar.literal("}")
        // The rules for the rest of the object, before any property was written and after one.
        var (opening, continuing) = (closing, closing)
        let others = all.parts.compactMap { $0["additionalProperties"] }
        if !others.isEmpty || all.parts.allSatisfy({ $0.json["properties"] == nil }) {
            let key = grammar.add(.string(StringRule(otherThan: properties.map(\.key))))
            let first = prefixed("", key, prefixed(": ", rule(for: others)))
            let later = prefixed(", ", first)
            opening = grammar.add(.list(.init(leading: [first], rest: later, closing: closing)))
            continuing = grammar.add(.list(.init(leading: [], rest: later, closing: closing)))
        }
        for (key, schemas) in properties.reversed() {
            let first = prefixed("\(JSONValue.string(key)): ", rule(for: schemas), continuing)
            let later = prefixed(", ", first)
            opening = required.contains(key) ? first : grammar.add(.choice([first, opening]))
            continuing = required.contains(key) ? later : grammar.add(.choice([later, continuing]))
        }
        return prefixed("{", opening)
    }

    /// Refuses a `oneOf` unless its alternatives differ in type, in constants, or in a required constant property.
    private func requireExclusive(_ branches: [Subschema], of part: Subschema, within all: Conjunction) throws {
        let facts = try branches.map { branch in
            let own = try Conjunction(all.parts + [branch], root: root)
            let required = Set(own.parts.flatMap(\.required))
            var tags: [String: Set<String>] = [:]
            for (key, schemas) in own.properties where required.contains(key) {
                tags[key] = try Conjunction(schemas, root: root).constants.map { Set($0.map(\.canonicalText)) }
            }
            return (types: own.types, constants: own.constants.map { Set($0.map(\.canonicalText)) }, tags: tags)
        }
        for (index, one) in facts.enumerated() {
            for other in facts[..<index] {
                let shared = one.types.intersection(other.types)
                if let values = one.constants, other.constants?.isDisjoint(with: values) == true { continue }
                let isTagged = one.tags.contains { other.tags[$0.key]?.isDisjoint(with: $0.value) == true }
                if shared.isEmpty || shared == [.object] && isTagged { continue }
                throw part.refusal("a value could match two alternatives of oneOf. Use anyOf")
            }
        }
    }
}
