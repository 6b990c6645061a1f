format: jb-book
root: docs/index
parts:
  - caption: Registration
    chapters:
      - file: notebooks/registration/tour
      - file: notebooks/registration/intensity
      - file: notebooks/registration/solver
      - file: notebooks/registration/gate
  - caption: Evaluating the proposals
    chapters:
      - file: notebooks/registration/descriptors
      - file: notebooks/registration/numerics
      - file: notebooks/registration/multiscale
      - file: notebooks/registration/information
      - file: notebooks/registration/robust
      - file: notebooks/registration/stiffness
      - file: notebooks/registration/siren
      - file: notebooks/registration/gradients
      - file: notebooks/registration/battery
      - file: notebooks/registration/scans
  - caption: Supervoxels
    chapters:
      - file: notebooks/supervoxels/spectrum
      - file: notebooks/supervoxels/matching
      - file: notebooks/supervoxels/beyond
  - caption: Thin surfaces
    chapters:
      - file: notebooks/surfaces/score
      - file: notebooks/surfaces/sheets
      - file: notebooks/surfaces/ablations
  - caption: Manual
    chapters:
      - file: docs/commands
      - file: docs/python
      - file: docs/files
      - file: docs/trust
      - file: docs/transforms
      - file: docs/cohorts
      - file: docs/other-tools
      - file: docs/supervoxels
      - file: docs/surfaces
      - file: docs/surface-method
      - file: docs/networks
      - file: docs/extending
      - file: docs/method
      - file: docs/benchmarks
      - file: docs/measurements
      - file: docs/platforms
      - file: docs/reference
      - file: docs/developing
      - file: CHANGELOG
