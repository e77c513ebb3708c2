// As much of SwiftUI as the manual and the sample app use, so that their views' use of our types is compiled on Linux.

@MainActor public protocol View {}

public struct Leaf: View {}

@MainActor @resultBuilder public enum ViewBuilder {
    public static func buildBlock(_ views: any View...) -> Leaf { Leaf() }
    public static func buildEither(first view: Leaf) -> Leaf { view }
    public static func buildEither(second view: Leaf) -> Leaf { view }
}

public struct Binding<Value> {}

@propertyWrapper @dynamicMemberLookup public struct Bindable<Value> {
    public var wrappedValue: Value
    public var projectedValue: Bindable { self }

    public init(wrappedValue: Value) { self.wrappedValue = wrappedValue }

    public subscript<Member>(dynamicMember path: ReferenceWritableKeyPath<Value, Member>) -> Binding<Member> { .init() }
}

@propertyWrapper public struct State<Value> {
    private let value: Value
    public var wrappedValue: Value {
        get { value }
        nonmutating set {}
    }
    public var projectedValue: Bindable<Value> { Bindable(wrappedValue: value) }

    public init(wrappedValue: Value) { value = wrappedValue }
}

// swift-format-ignore: AlwaysUseLowerCamelCase
extension View {
    public func VStack(@ViewBuilder _ content: () -> Leaf) -> Leaf { Leaf() }
    public func HStack(@ViewBuilder _ content: () -> Leaf) -> Leaf { Leaf() }
    public func ScrollView(@ViewBuilder _ content: () -> Leaf) -> Leaf { Leaf() }
    public func List<Item: Identifiable>(_ items: [Item], row: (Item) -> Leaf) -> Leaf { Leaf() }
    public func Text(_ text: String) -> Leaf { Leaf() }
    public func TextField(_ title: String, text: Binding<String>) -> Leaf { Leaf() }
    public func Button(_ title: String, action: @escaping @MainActor () -> Void) -> Leaf { Leaf() }
    public func ShareLink(item: String) -> Leaf { Leaf() }

    public func bold(_ isActive: Bool) -> Leaf { Leaf() }
    public func italic() -> Leaf { Leaf() }
    public func padding() -> Leaf { Leaf() }
    public func disabled(_ isDisabled: Bool) -> Leaf { Leaf() }
    public func onSubmit(_ action: @escaping @MainActor () -> Void) -> Leaf { Leaf() }
    public func task(_ action: @escaping @MainActor () async -> Void) -> Leaf { Leaf() }
}
