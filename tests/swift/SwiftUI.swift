// As much of SwiftUI as the guide's view needs, so that its use of the view model is compiled on Linux.

@MainActor public protocol View {}

public struct Leaf: View {
    public func disabled(_ isDisabled: Bool) -> some View { self }
}

@resultBuilder public enum ViewBuilder {
    @MainActor public static func buildBlock(_ views: any View...) -> Leaf { Leaf() }
}

public struct Binding<Value> {}

@propertyWrapper @dynamicMemberLookup public struct Bindable<Value: AnyObject> {
    public var wrappedValue: Value
    public var projectedValue: Bindable { self }

    public init(wrappedValue: Value) { self.wrappedValue = wrappedValue }

    public subscript<Member>(dynamicMember path: ReferenceWritableKeyPath<Value, Member>) -> Binding<Member> { .init() }
}

// swift-format-ignore: AlwaysUseLowerCamelCase
extension View {
    public func VStack(@ViewBuilder _ content: () -> Leaf) -> Leaf { Leaf() }
    public func List<Item: Identifiable>(_ items: [Item], row: (Item) -> Leaf) -> Leaf { Leaf() }
    public func Text(_ text: String) -> Leaf { Leaf() }
    public func TextField(_ title: String, text: Binding<String>) -> Leaf { Leaf() }
    public func Button(_ title: String, action: @escaping @MainActor () -> Void) -> Leaf { Leaf() }
}
