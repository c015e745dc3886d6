"""The sidecar of NxBridge: lowers Nx programs to StableHLO and runs them on PJRT devices."""

__version__ = "0.1.0"
