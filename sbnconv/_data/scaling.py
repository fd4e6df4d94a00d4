from sbnconv._runtime.drift import LayerFit, Scale, fit_scale

__all__ = ["LayerFit", "Scale", "fit_scale"]
