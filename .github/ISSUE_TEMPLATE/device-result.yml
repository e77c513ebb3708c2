name: A device's result
description: Tell us how a bundle ran on your iPhone, iPad or Mac. A pass helps as much as a failure.
title: "Device: "
body:
  - type: input
    id: device
    attributes:
      label: Device and system
      placeholder: iPhone 16 Pro, iOS 18.6
    validations:
      required: true
  - type: input
    id: bundle
    attributes:
      label: How the bundle was made
      description: The output of `coremill --version`, and the command.
      placeholder: 0.3.0; coremill convert HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2
    validations:
      required: true
  - type: textarea
    id: result
    attributes:
      label: Result
      description: >-
        On a Mac, the output of `coremill doctor BUNDLE` and of `swift run -c release coremill-swift bench BUNDLE`.
        On an iPhone, what the Check screen of `examples/SampleApp` shares. Neither holds a prompt of yours.
      render: text
    validations:
      required: true
  - type: textarea
    id: more
    attributes:
      label: Anything else
      description: Such as a compiler's error, or where Xcode's performance report placed the ops.
