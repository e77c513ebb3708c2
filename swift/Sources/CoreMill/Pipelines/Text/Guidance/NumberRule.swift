/// A JSON number within bounds. A byte is taken only if some number that starts so is within them.
///
/// An integer fits `Int`, and any other number is finite as a `Double`. A bounded one has no exponent, and at most 18
/// decimals, so it is compared exactly in fixed point.
struct NumberRule {
    enum Phase: UInt8 {
        case start, afterMinus, whole, afterPoint, fraction, afterE, afterExponentSign, exponent
    }

    struct State {
        var phase = Phase.start
        var isNegative = false
        var decimals: UInt8 = 0
        var exponent: UInt16 = 0
        /// The magnitude so far, in fixed point.
        var magnitude: Int128 = 0
    }

    /// The powers of ten up to `one`.
    private static let powers = (0..<18).reduce(into: [Int128(1)]) { all, _ in all.append(all[all.count - 1] * 10) }
    private static let one: Int128 = 1_000_000_000_000_000_000
    private static let largest = 10 * one * one - 1
    private static let (mostFreeDecimals, largestExponent) = (UInt8(20), UInt16(288))

    private let isInteger: Bool
    /// Inclusive, in fixed point.
    private var lowest = -largest, highest = largest
    private var isBounded = false

    init(isInteger: Bool) {
        self.isInteger = isInteger
        if isInteger { (lowest, highest) = (Int128(Int.min) * Self.one, Int128(Int.max) * Self.one) }
    }

    var isEmpty: Bool { lowest > highest }

    /// Narrows the range by a bound, which must be a finite number.
    mutating func limit(to bound: JSONValue, isUpper: Bool, isExclusive: Bool) {
        // An upper bound is rounded down, and a lower one is the upper bound of the negated numbers.
        let sign: Int128 = isUpper ? 1 : -1
        var limit: Int128
        if case .integer(let value) = bound, value.magnitude > 1 << 53 {
            limit = (sign * Int128(value) - (isExclusive ? 1 : 0)) * Self.one
        } else {
            // A reader rounds the text to a double, so an exclusive bound gives way to the double beside it.
            let value = Double(sign) * (bound.numberValue ?? 0)
            limit = Self.fixedPoint(atMost: isExclusive ? value.nextDown : value)
        }
        if isInteger { limit -= (limit % Self.one + Self.one) % Self.one }
        if isUpper { highest = min(highest, limit) } else { lowest = max(lowest, -limit) }
        isBounded = true
    }

    /// Converts the shortest decimal form of `value`, rounding down.
    private static func fixedPoint(atMost value: Double) -> Int128 {
        guard abs(value) < 0x1p53 else { return Int128(min(max(value, -2e19), 2e19)) * one }
        let parts = value.description.split(separator: "e")
        let decimals = parts[0].drop { $0 != "." }.dropFirst().count
        let digits = Int128(parts[0].filter { $0 != "." }) ?? 0
        let shift = 18 - decimals + (parts.dropFirst().first.flatMap { Int($0) } ?? 0)
        if shift >= 0 { return (0..<shift).reduce(digits) { product, _ in product * 10 } }
        let (quotient, remainder) = digits.quotientAndRemainder(dividingBy: powers[min(-shift, 18)])
        return remainder < 0 ? quotient - 1 : quotient
    }

    /// Takes a byte, and returns whether the number may have it.
    func advance(_ state: inout State, by byte: UInt8) -> Bool {
        let digit = byte &- UInt8(ascii: "0")
        let isFree = !isInteger && !isBounded
        switch state.phase {
        case .start where byte == UInt8(ascii: "-"):
            (state.phase, state.isNegative) = (.afterMinus, true)
            return !isEmpty && (lowest < 0 || isFree)
        case .start where digit < 10, .afterMinus where digit < 10, .whole where digit < 10 && state.magnitude > 0:
            guard state.magnitude < Self.largest / 10 else { return false }
            (state.phase, state.magnitude) = (.whole, state.magnitude * 10 + Int128(digit) * Self.one)
            var (start, width) = (state.magnitude, Self.one)
            while !allows(start, to: start + width - 1, state) {
                guard start > 0, start < Self.largest / 10 else { return false }
                (start, width) = (start * 10, width * 10)  // with one more digit
            }
            return true
        case .whole where byte == UInt8(ascii: ".") && !isInteger:
            state.phase = .afterPoint
            return allows(state.magnitude, to: state.magnitude + Self.one - 1, state)
        case .afterPoint where digit < 10, .fraction where digit < 10:
            (state.phase, state.decimals) = (.fraction, state.decimals + 1)
            if isFree { return state.decimals <= Self.mostFreeDecimals }
            guard state.decimals <= 18 else { return false }
            let unit = Self.powers[18 - Int(state.decimals)]
            state.magnitude += Int128(digit) * unit
            return allows(state.magnitude, to: state.magnitude + unit - 1, state)
        case .whole, .fraction:
            state.phase = .afterE
            return isFree && byte | 0x20 == UInt8(ascii: "e")
        case .afterE where byte == UInt8(ascii: "+") || byte == UInt8(ascii: "-"):
            state.phase = .afterExponentSign
            return true
        case .afterE where digit < 10, .afterExponentSign where digit < 10:
            (state.phase, state.decimals, state.exponent) = (.exponent, 1, UInt16(digit))
            return true
        case .exponent where digit < 10:
            (state.decimals, state.exponent) = (state.decimals + 1, state.exponent * 10 + UInt16(digit))
            return state.decimals <= 3 && state.exponent <= Self.largestExponent
        default: return false
        }
    }

    /// Returns whether the number may end here.
    func isComplete(_ state: State) -> Bool {
        let canEnd = state.phase == .whole || state.phase == .fraction || state.phase == .exponent
        return canEnd && allows(state.magnitude, to: state.magnitude, state)
    }

    /// Returns whether any of these magnitudes, with the state's sign, is within the bounds.
    private func allows(_ first: Int128, to last: Int128, _ state: State) -> Bool {
        guard state.isNegative else { return first <= highest && last >= lowest }
        return -last <= highest && -first >= lowest && (first > 0 || !isInteger)  // no integer is -0
    }
}
