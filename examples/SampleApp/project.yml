name: SampleApp
options:
  bundleIdPrefix: org.example.coremill
  deploymentTarget: { iOS: "18.0", macOS: "15.0" }
packages:
  coremill:
    path: ../..
targets:
  SampleApp:
    type: application
    supportedDestinations: [iOS, macOS]
    sources:
      - App
      - Model
      - Views
      - { path: Bundles, type: folder, buildPhase: resources }
    scheme: {}
    dependencies:
      - { package: coremill, product: CoreMill }
    settings:
      SWIFT_VERSION: "6.0"
      GENERATE_INFOPLIST_FILE: true
      MARKETING_VERSION: "1.0"
      CURRENT_PROJECT_VERSION: "1"
      INFOPLIST_KEY_UILaunchScreen_Generation: true
      INFOPLIST_KEY_NSMicrophoneUsageDescription: Dictation turns your speech into text on this device.
