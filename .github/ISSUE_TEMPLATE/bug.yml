name: Something went wrong
description: An error, a crash or a wrong result, on any machine
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: The command or code that you ran, what it gave, and what you expected.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The report of `coremill doctor`
      description: >-
        Run `coremill doctor BUNDLE`, or `coremill doctor` if you have no bundle, and paste all of its output.
        It names no folder of yours.
    validations:
      required: true
  - type: input
    id: device
    attributes:
      label: iPhone or iPad
      description: If it happened in an app, the device, its iOS version, and whether the bundle's self-test passed.
