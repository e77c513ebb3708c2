// Pixels from Core Image. Linux lacks that framework, so this file has never been compiled.

#if canImport(CoreImage)
    import CoreImage

    extension RGBImage {
        /// Renders an image in sRGB. Transparent parts get a backdrop that contrasts with what is drawn.
        ///
        /// Load a photo with the option `applyOrientationProperty`.
        public init(_ image: CIImage) throws {
            let bounds = image.extent.integral
            guard !bounds.isInfinite, !bounds.isEmpty else {
                throw CoreMillError.invalidInput("The image has no size.")
            }
            let (width, height) = (Int(bounds.width), Int(bounds.height))
            var rgba = [UInt8](repeating: 0, count: 4 * width * height)
            CIContext().render(
                image, toBitmap: &rgba, rowBytes: 4 * width, bounds: bounds, format: .RGBA8,
                colorSpace: CGColorSpace(name: CGColorSpace.sRGB))
            try self.init(width: width, height: height, rgba: rgba, isPremultiplied: true)
        }
    }
#endif
