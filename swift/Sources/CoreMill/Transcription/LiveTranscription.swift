import Synchronization

/// One model's way through speech that is still going on.
protocol Listener: AnyObject {
    /// The samples between two partial passes.
    var interval: Int { get }
    /// The most samples that a stretch may have.
    var longest: Int { get }

    /// Runs a partial pass over an unfinished stretch. Returns what became final, and the text after that.
    func revise(_ stretch: Stretch, on runner: isolated Runner) async throws -> LiveTranscription.Update

    /// Returns the remaining text of a finished stretch, or nil if the passes over it left nothing to go on from.
    func close(_ stretch: Stretch, on runner: isolated Runner) async throws -> [Transcript.Segment]?
}

/// A transcription of sound that is still arriving, as a sequence of updates.
///
/// The work stops when it is cancelled or released, or when the task that reads it is cancelled.
public struct LiveTranscription: AsyncSequence, Sendable {
    /// What has changed.
    public struct Update: Sendable {
        /// The segments that have just become final. They never change.
        public let segments: [Transcript.Segment]
        /// The text after all the final segments, which may still change.
        public let partial: String
    }

    /// The sound that waits for the model.
    fileprivate final class Inbox: Sendable {
        let pieces = Mutex<(waiting: [(samples: [Float], rate: Int)], isClosed: Bool)>(([], false))
        let (arrivals, arrived) = AsyncStream.makeStream(of: Void.self, bufferingPolicy: .bufferingNewest(1))

        func close() {
            pieces.withLock { $0.isClosed = true }
            arrived.finish()
        }
    }

    private let sampleRate: Int
    private let inbox: Inbox
    private let updates: AsyncThrowingStream<Update, any Error>
    private let task: Task<Transcript, any Error>

    fileprivate init(
        sampleRate: Int,
        _ work: @escaping @Sendable (Inbox, _ emit: @escaping @Sendable (Update) -> Void) async throws -> Transcript
    ) {
        let (inbox, (updates, continuation)) = (Inbox(), AsyncThrowingStream.makeStream(of: Update.self))
        let task = Task {
            defer { inbox.close() }
            do {
                let transcript = try await work(inbox) { continuation.yield($0) }
                continuation.finish()
                return transcript
            } catch {
                continuation.finish(throwing: error)
                throw error
            }
        }
        continuation.onTermination = { if case .cancelled = $0 { task.cancel() } }
        (self.sampleRate, self.inbox, self.updates, self.task) = (sampleRate, inbox, updates, task)
    }

    /// Returns an iterator over the updates. Only one task may read them.
    public func makeAsyncIterator() -> AsyncThrowingStream<Update, any Error>.Iterator { updates.makeAsyncIterator() }

    /// Adds the next piece of sound, of any length. It returns at once, and any thread may call it.
    /// - Parameters:
    ///   - samples: One channel, from -1 to 1.
    ///   - sampleRate: Their rate in hertz, if it is not the one that the transcription started with.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` if the samples are not valid or the transcription has ended.
    public func feed(_ samples: [Float], sampleRate: Int? = nil) throws {
        let rate = sampleRate ?? self.sampleRate
        try Resampler.check(rate)
        if !samples.isEmpty { try samples.checkAsSound() }
        try inbox.pieces.withLock {
            guard !$0.isClosed else { throw CoreMillError.invalidInput("This transcription has ended. Start another.") }
            $0.waiting.append((samples, rate))
        }
        inbox.arrived.yield()
    }

    /// Ends the sound, waits until the rest of the text is final, and returns the whole transcript.
    @discardableResult
    public func finish() async throws -> Transcript {
        defer { withExtendedLifetime(updates) {} }
        inbox.close()
        return try await task.valuePassingOnCancellation
    }

    /// Stops before the next step, and drops the text that is not final.
    public func cancel() { task.cancel() }
}

/// Takes the sound of a live transcription through the detector and the model.
private final class LiveLoop {
    private let transcriber: any Transcriber
    private let listener: any Listener
    private let keepsUp: Bool
    private let emit: @Sendable (LiveTranscription.Update) -> Void
    private var finder: StretchFinder
    private var resampler: Resampler?
    private var peak: Float = 1
    private var unread: [Float] = []
    /// The place of the last partial pass.
    private var revised = 0
    private var (segments, partial) = ([Transcript.Segment](), "")

    init(
        _ transcriber: any Transcriber, _ detector: VoiceDetector, keepsUp: Bool,
        emit: @escaping @Sendable (LiveTranscription.Update) -> Void
    ) {
        (self.transcriber, self.keepsUp, self.emit) = (transcriber, keepsUp, emit)
        listener = transcriber.makeListener()
        finder = StretchFinder(detector, transcriber.rules, isLive: true, longest: listener.longest)
    }

    func run(_ inbox: LiveTranscription.Inbox, on runner: isolated Runner) async throws -> Transcript {
        // All that came during a pass is read at once, so a slow model runs fewer passes and loses nothing.
        for await _ in inbox.arrivals { try await read(inbox, isLast: false, on: runner) }
        try Task.checkCancellation()
        try await read(inbox, isLast: true, on: runner)
        return Transcript(segments: segments, duration: seconds(finder.position))
    }

    private func take(_ samples: [Float], at rate: Int) throws {
        if resampler?.rate != rate {
            unread += resampler?.resample([], isLast: true) ?? []
            resampler = try Resampler(from: rate)
        }
        peak = samples.reduce(peak) { max($0, abs($1)) }  // as on the 16-bit scale
        unread += resampler?.resample(peak == 1 ? samples : samples.map { [peak] in $0 / peak }) ?? []
    }

    private func read(_ inbox: LiveTranscription.Inbox, isLast: Bool, on runner: isolated Runner) async throws {
        let pieces = inbox.pieces.withLock { pieces in
            defer { pieces.waiting = [] }
            return pieces.waiting
        }
        for (samples, rate) in pieces { try take(samples, at: rate) }
        if isLast { unread += resampler?.resample([], isLast: true) ?? [] }
        var (rest, ended) = (unread[...], [Stretch]())
        while rest.count >= (isLast ? 1 : VoiceDetector.block) {
            ended += try await finder.read(rest.prefix(VoiceDetector.block))
            rest = rest.dropFirst(VoiceDetector.block)
            guard !keepsUp else { continue }
            try await close(&ended, on: runner)
            if !isLast { try await revise(on: runner) }
        }
        unread = Array(rest)
        if isLast, let last = finder.finish() { ended.append(last) }
        try await close(&ended, on: runner)
        if keepsUp { try await revise(on: runner) }
    }

    private func show(_ update: LiveTranscription.Update) {
        if !update.segments.isEmpty || update.partial != partial { emit(update) }
        segments += update.segments
        partial = update.partial
    }

    /// Makes the text of finished stretches final. Those that piled up share windows.
    private func close(_ ended: inout [Stretch], on runner: isolated Runner) async throws {
        guard let first = ended.first else { return }
        let revised = try await listener.close(first, on: runner)
        var (found, packer) = (revised ?? [], transcriber.packer)
        for pack in packer.add(ended.dropFirst(revised == nil ? 0 : 1), isLast: true) {
            found += try await transcriber.transcribe(pack, on: runner)
        }
        ended = []
        show(.init(segments: found, partial: ""))
    }

    private func revise(on runner: isolated Runner) async throws {
        guard let stretch = finder.unfinished, stretch.end - max(revised, stretch.onset) >= listener.interval,
            // What a pass hears must stay in this stretch, if it is cut for its length.
            stretch.samples.count < max(listener.longest - StretchFinder.cutWithin, listener.longest / 2)
        else { return }
        show(try await listener.revise(stretch, on: runner))
        revised = stretch.end
    }
}

extension ModelBundle {
    /// Starts to transcribe sound that is still arriving, as from a microphone.
    /// - Parameters:
    ///   - sampleRate: That of the samples to come, in hertz.
    ///   - options: The language, and how to decode. A bundle with a router takes its second route by default.
    ///   - keepsUp: Whether partial passes are skipped while the model is slower than the sound. Without it all are
    ///     run, so the text depends on neither the device's speed nor the sizes of the pieces.
    /// - Returns: The transcription, to feed and to read.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func listen(
        sampleRate: Int = Transcript.sampleRate, options: Transcript.Options = .init(), keepsUp: Bool = true
    ) async throws -> LiveTranscription {
        try Resampler.check(sampleRate)
        let (model, route) = try await chosenModel(for: nil, asked: options.route)
        _ = try model.transcriber(options)  // so that a bad option is refused now
        let detector = try await VoiceDetector(of: model, isOn: options.detectsVoice)
        return LiveTranscription(sampleRate: sampleRate) { inbox, emit in
            var transcript = try await model.runner.perform { runner in
                try await LiveLoop(model.transcriber(options), detector, keepsUp: keepsUp, emit: emit)
                    .run(inbox, on: runner)
            }
            transcript.route = route
            return transcript
        }
    }
}
