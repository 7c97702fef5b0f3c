# A browser and its driver, in which tools/ampguard_tools/gate/browser_checks.py opens the gate's report.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - firefox=157.0
  - geckodriver=0.37.1
  - selenium=4.51.0
  - gtk3=3.24
  - alsa-lib=1.2
  - python=3.11
  - pytest=9.1.1
