# Copy this to .github/workflows/, and check-sharding.sh and scenarios/ to sharding/. Set the
# repository variable SHARDSIM_SOURCE to git+URL@COMMIT: a commit, since it is the cache's key.
name: sharding

on:
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  shardsim:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      SHARDSIM_SOURCE: ${{ vars.SHARDSIM_SOURCE }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - id: wheel
        uses: actions/cache/restore@v4
        with:
          path: shardsim-wheel
          key: shardsim-ubuntu-24.04-${{ vars.SHARDSIM_SOURCE }}
      - name: Build the wheel
        if: steps.wheel.outputs.cache-hit != 'true'
        run: |
          sudo apt-get update
          sudo apt-get install --yes libboost-context-dev libcli11-dev libfmt-dev libhwy-dev \
            libminizip-dev libopenblas-dev libtomlplusplus-dev libutf8proc-dev libxxhash-dev \
            nlohmann-json3-dev zlib1g-dev
          pip wheel --no-deps --wheel-dir shardsim-wheel "${SHARDSIM_SOURCE:?}"
      # Saved here, so that a failed check does not cost the next run a build.
      - if: steps.wheel.outputs.cache-hit != 'true'
        uses: actions/cache/save@v4
        with:
          path: shardsim-wheel
          key: ${{ steps.wheel.outputs.cache-primary-key }}
      - run: pip install shardsim-wheel/*.whl

      - name: Verify the scenarios
        run: sharding/check-sharding.sh sharding/scenarios
        env:
          # A pull request gets the same cases each time, and the night gets more, and new ones.
          FUZZ_SEED: ${{ github.event_name == 'schedule' && github.run_number || 1 }}
          FUZZ_CASES: ${{ github.event_name == 'schedule' && 5000 || 200 }}

      - name: Keep the reports and the shrunk scenarios
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: shardsim-results
          path: shardsim-results
