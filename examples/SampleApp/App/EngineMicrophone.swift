import AVFAudio
import CoreMill

/// The device's microphone.
@MainActor
final class EngineMicrophone: Microphone {
    private let engine = AVAudioEngine()

    func start(feeding live: LiveTranscription) async throws {
        guard await AVAudioApplication.requestRecordPermission() else {
            throw CoreMillError.invalidInput("Allow this app to use the microphone, in Settings.")
        }
        #if os(iOS)
            try AVAudioSession.sharedInstance().setCategory(.record)
            try AVAudioSession.sharedInstance().setActive(true)
        #endif
        engine.inputNode.installTap(onBus: 0, bufferSize: 4096, format: nil) { @Sendable buffer, _ in
            try? live.feed(buffer)  // it throws only once the transcription has ended
        }
        try engine.start()
    }

    func stop() {
        engine.stop()
        engine.inputNode.removeTap(onBus: 0)
    }
}
