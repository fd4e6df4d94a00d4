from sbnconv._runtime.drift import Drift, Moments, channel_drift, drift, pooled

__all__ = ["Drift", "Moments", "channel_drift", "drift", "pooled"]
