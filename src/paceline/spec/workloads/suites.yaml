# The test suites of NVIDIA's JAX Toolbox, at their paths in its images. None of these entries has run in those images.

jax-tests:
  description: JAX's tests without Pallas's, in nvidia/jax:jax. Needs pytest and absl-py. Never run in that image
  # The Toolbox runs these files through Bazel, with these settings.
  source: NVIDIA/JAX-Toolbox .github/container/test-jax.sh and Dockerfile.jax, at bcbbfa57
  framework: pytest
  command:
    [pytest, /opt/jax/tests, --ignore=/opt/jax/tests/pallas, --ignore=/opt/jax/tests/mosaic,
     --ignore=/opt/jax/tests/multiprocess]
  env: &jax_settings
    JAX_ENABLE_X64: "true"
    JAX_SKIP_SLOW_TESTS: "1"
    JAX_EXCLUDE_TEST_TARGETS: PmapTest.testSizeOverflow
    XLA_PYTHON_CLIENT_ALLOCATOR: platform
    XLA_PYTHON_CLIENT_PREALLOCATE: "false"

pallas-tests:
  description: Pallas's tests, in nvidia/jax:jax. Needs pytest and absl-py. Never run in that image
  source: NVIDIA/JAX-Toolbox .github/container/test-jax.sh and Dockerfile.jax, at bcbbfa57
  framework: pytest
  command: [pytest, /opt/jax/tests/pallas]
  env: *jax_settings

equinox-tests:
  description: Equinox's tests, in nvidia/jax:equinox. Needs pytest and its test extras. Never run in that image
  source: NVIDIA/JAX-Toolbox .github/container/Dockerfile.equinox at bcbbfa57, and .github/workflows/_ci.yaml at 3638a661
  framework: pytest
  command: [pytest, /opt/equinox/tests]

levanter-tests:
  description: Levanter's tests, in nvidia/jax:levanter. Needs pytest, flake8, soundfile and librosa. Never run in that image
  source: NVIDIA/JAX-Toolbox .github/workflows/_ci.yaml at 3638a661
  framework: pytest
  command: [pytest, -o, pythonpath=/opt/levanter/tests, /opt/levanter/tests]
