import Foundation
import Testing

@testable import CoreMill

/// What is kept on the device, and when it is deleted.
struct StorageTests {
    private let storage = Fixtures.scratch()
    private let repository = HubRepository("owner/name", revision: "v1", subfolder: "small")

    private var compiled: Set<String> {
        Set((try? FileManager.default.contentsOfDirectory(atPath: storage.path + "/compiled")) ?? [])
    }

    /// Puts a copy of a fixture in `folder`, in place of what was there.
    @discardableResult
    private func put(_ name: String, at folder: URL = Fixtures.scratch().appendingPathComponent("model")) throws -> URL
    {
        try? FileManager.default.removeItem(at: folder)
        try folder.deletingLastPathComponent().makeLastingFolder()
        try FileManager.default.copyItem(at: Fixtures.url(name), to: folder)
        return folder
    }

    private func write(_ path: String, in folder: URL) throws {
        let file = folder.appendingPathComponent(path)
        try file.deletingLastPathComponent().makeLastingFolder()
        try Data(count: 100).write(to: file)
    }

    private func expectReply(of bundle: ModelBundle, as name: String) async throws {
        let expected = try #require(Fixtures.shared.replies[name]?.last { $0.prompt.count < 30 })
        #expect(try await bundle.generate(.tokens(expected.prompt), options: .tokens(4)).tokens == expected.tokens)
    }

    /// A ladder's longer functions are loaded late, so its compiled models must still be there.
    @Test func twoBundlesOfOneNameLeaveEachOtherAlone() async throws {
        let first = try await load(put("llama-state-ladder"), storage: storage)
        let own = compiled
        _ = try await load(put("llama-io"), storage: storage)
        #expect(own.isStrictSubset(of: compiled))
        try await expectReply(of: first, as: "llama-state-ladder")
    }

    @Test func aReplacedBundlesModelsGoOnlyOnceItIsReleased() async throws {
        let folder = try put("llama-state-ladder")
        var old: ModelBundle? = try await load(folder, storage: storage)
        let before = compiled
        _ = try await load(put("lfm2-io", at: folder), storage: storage)
        try await expectReply(of: try #require(old), as: "llama-state-ladder")
        let both = compiled
        old = nil
        _ = try await load(folder, storage: storage)
        #expect(compiled == both.subtracting(before) && !compiled.isEmpty && !before.isEmpty)
    }

    @Test(arguments: ["llama-state", "v1/native-compressed/bundle"])
    func copiesShareTheirModelsUntilTheLastIsRemoved(name: String) async throws {
        let folders = [try put(name), try put(name)]
        _ = try await load(folders[0], storage: storage)
        let first = compiled
        _ = try await load(folders[1], storage: storage)
        #expect(Set(StoredBundle.all(in: storage).map(\.folder.path)) == Set(folders.map(\.path)))
        try await StoredBundle(folder: folders[0], in: storage).remove()
        #expect(compiled == first && !first.isEmpty)
        try await StoredBundle(folder: folders[1], in: storage).remove()
        #expect(storage.filesWithin.isEmpty && folders.allSatisfy(\.exists))
    }

    @Test func aDamagedPackageIsNotKeptUnderTheSoundOnesKey() async throws {
        let folder = try put("llama-state")
        let weights = try #require(folder.filesWithin.first { $0.path.hasSuffix("weight.bin") }).url
        var bytes = try Data(contentsOf: weights)
        bytes[bytes.count / 2] ^= 1
        try bytes.write(to: weights)
        await expectRefusal("manifest's hash") { try await load(folder, storage: storage) }
        try await expectReply(of: load(Fixtures.url("llama-state"), storage: storage), as: "llama-state")
    }

    @Test func allOfADownloadIsListedAndRemovedButNotWhileItIsLoaded() async throws {
        let folder = try put("llama-state", at: repository.folder(in: storage))
        try write("piece", in: Storage.partial(of: folder))
        var bundle: ModelBundle? = try await .load(repository, configuration: .testing(storage: storage))
        let stored = try #require(StoredBundle.all(in: storage).first)
        #expect(stored.repository?.folder(in: storage).path == folder.path && stored.folder.path == folder.path)
        let kept = storage.filesWithin.filter { !$0.path.hasPrefix("bundles/") }
        #expect(stored.files.count == 2 + compiled.count && stored.size == kept.compactMap(\.url.size).reduce(0, +))

        await expectRefusal("is loaded") { try await stored.remove() }
        try await expectReply(of: try #require(bundle), as: "llama-state")
        bundle = nil
        try await StoredBundle(repository, in: storage).remove()
        #expect(storage.filesWithin.isEmpty && StoredBundle.all(in: storage).isEmpty)
    }

    @Test func aCancelledDownloadIsListedAndRemoved() async throws {
        try write("piece", in: Storage.partial(of: repository.folder(in: storage)))
        let stored = StoredBundle.all(in: storage)
        #expect(stored.map(\.size) == [100] && stored.map(\.id) == [StoredBundle(repository, in: storage).id])
        try await stored.first?.remove()
        #expect(storage.filesWithin.isEmpty)
    }

    @Test func theNextLoadClearsWhatADeletedDownloadAndAnEarlierReleaseLeft() async throws {
        let folder = try put("llama-state", at: repository.folder(in: storage))
        _ = try await ModelBundle.load(repository, configuration: .testing(storage: storage))
        try write("compiled/\(String(repeating: "a", count: 24))/old.mlmodelc/model.mil", in: storage)
        let left = compiled
        try write("compiled/the app's own", in: storage)
        try FileManager.default.removeItem(at: folder)
        _ = try await load(Fixtures.url("lfm2-io"), storage: storage)
        #expect(compiled.isDisjoint(with: left) && compiled.contains("the app's own"))
        #expect(StoredBundle.all(in: storage).map(\.folder.lastPathComponent) == ["lfm2-io"])
    }
}
