import Foundation

/// Why a call failed. Each message names the cause and the cure.
public enum CoreMillError: Error, Sendable, Equatable {
    /// A file of the bundle is missing, cut short or not what its manifest says.
    case damagedBundle(String)
    /// The bundle is sound, but needs a newer CoreMill, or is made for another task.
    case unsupported(String)
    /// A prompt or an option cannot be used.
    case invalidInput(String)
    /// The input needs more tokens than the context holds.
    case contextFull(needed: Int, context: Int)
    /// A typed reply ended before its value did. `partial` has the JSON so far, with what was open closed.
    case incomplete(partial: JSONValue?, reason: Generation.StopReason)
    /// The model's chat template is missing, or refused the messages.
    case chatTemplate(String)
    /// Core ML could not compile, load or run a package.
    case coreML(String)
    /// The model's logits are not finite.
    case notFinite
    /// Another part's results are not finite, such as an encoder's.
    case overflow(in: String)
    /// The hub refused, the connection failed, or a file arrived damaged. Trying again resumes.
    case download(String)
    /// A file could not be read, written or deleted.
    case storage(String)
}

extension CoreMillError: LocalizedError {
    /// The cause and the cure, in a sentence or two.
    public var errorDescription: String? {
        switch self {
        case .damagedBundle(let cause): "\(cause) Copy, download or convert the bundle again."
        case .contextFull(let needed, let context):
            "The prompt has \(needed) tokens, but this bundle's context is \(context). "
                + "Shorten it, or convert again with a larger context."
        case .incomplete(_, .toolCalls):
            "The model called a tool that the chat did not run, and gave no value. "
                + "Give each tool a body, or raise maxToolRounds."
        case .incomplete(_, let reason):
            "The reply ended before its value was whole, with the stop reason \(reason.rawValue). "
                + "Allow it more tokens, or bound the schema's strings and arrays."
        case .notFinite:
            "The model's logits are not finite, most likely from an fp16 overflow. "
                + "`coremill verify` names the op; converting with --fit-range usually cures it."
        case .overflow(let part):
            "The \(part) gave NaN or infinity, most likely from an fp16 overflow. "
                + "`coremill verify` names the op; converting with --precision fp32 avoids it."
        case .unsupported(let message), .invalidInput(let message), .chatTemplate(let message), .coreML(let message),
            .download(let message), .storage(let message):
            message
        }
    }
}

/// Runs `work`, and turns another library's error into one of ours.
func translating<Result>(
    to kind: (String) -> CoreMillError, _ action: @autoclosure () -> String, _ work: () throws -> Result
) throws -> Result {
    do {
        return try work()
    } catch let error where error is CoreMillError || error is CancellationError {
        throw error
    } catch {
        throw kind("\(action()): \(error.descriptionWithCauses)")
    }
}

extension Error {
    /// The description, and then those of the underlying errors, where Apple's frameworks often put the real cause.
    var descriptionWithCauses: String {
        var (texts, waiting) = ([localizedDescription], [self as NSError])
        for _ in 0..<8 where !waiting.isEmpty {
            let info = waiting.removeFirst().userInfo
            let several = info["NSMultipleUnderlyingErrorsKey"] as? [NSError] ?? []
            for cause in [info[NSUnderlyingErrorKey] as? NSError].compactMap({ $0 }) + several {
                waiting.append(cause)
                if !texts.contains(cause.localizedDescription) { texts.append(cause.localizedDescription) }
            }
        }
        return texts.joined(separator: " Cause: ")
    }
}
