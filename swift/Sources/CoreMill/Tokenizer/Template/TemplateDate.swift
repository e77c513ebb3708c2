import Foundation

/// A date and time with no zone, as a chat template's `strftime_now` prints it.
struct TemplateDate: Sendable {
    /// The moment at which a clock in Greenwich shows this date and time.
    private let seconds: Int

    /// The present, on this device's clock.
    static var now: TemplateDate {
        TemplateDate(seconds: Int(Date().timeIntervalSince1970) + TimeZone.current.secondsFromGMT())
    }

    /// Fills in a format with C's `strftime`, as Python does.
    func formatted(_ format: String) -> String {
        var moment = time_t(seconds)
        var fields = tm()
        gmtime_r(&moment, &fields)
        let zoneless = format.components(separatedBy: "%%").map {
            $0.replacingOccurrences(of: "%z", with: "").replacingOccurrences(of: "%Z", with: "")
        }
        var buffer = [CChar](repeating: 0, count: 32 * format.utf8.count + 1)
        let count = strftime(&buffer, buffer.count, zoneless.joined(separator: "%%"), &fields)
        return String(decoding: buffer.prefix(count).map { UInt8(truncatingIfNeeded: $0) }, as: UTF8.self)
    }
}

extension TemplateDate {
    /// Reads a date such as "2025-03-09T07:05:04".
    init?(_ text: String) {
        guard let date = try? Date(text + "Z", strategy: .iso8601) else { return nil }
        self.init(seconds: Int(date.timeIntervalSince1970))
    }
}
