import numpy as np

from imgsvd.denoising.multiscale_dct import compute_pilot_estimate
from imgsvd.denoising.nonlocal_bayes import list_reference_blocks, match_patches, refine_estimate
from imgsvd.denoising.patches import accumulate_weights, analyze_planes, synthesize_planes


def test_synthesize_planes_inverts_analyze_planes_with_all_coefficients(rng):
    planes = rng.normal(size=(2, 20, 26)).astype(np.float32)
    coefficients = analyze_planes(planes, 4, (16, 16))
    weights = 1 + rng.random(coefficients.shape[:2], np.float32)
    result = synthesize_planes(coefficients * weights[..., np.newaxis], 4, (16, 16)) / accumulate_weights(
        weights, 4
    )
    np.testing.assert_allclose(result, planes, atol=1e-5)


def test_match_patches_returns_nearest_patches(rng):
    features, is_eligible = rng.normal(size=(20, 20, 6)).astype(np.float32), np.zeros((20, 20), bool)
    is_eligible[6, 12] = True
    (group,) = match_patches(features, is_eligible, 8, list_reference_blocks(20)[0])
    assert set(group) == set(np.argsort(np.square(features - features[6, 12]).sum(axis=2), axis=None)[:8])


def test_refine_estimate_improves_pilot_on_periodic_pattern(rng, rmse):
    clean = np.tile(rng.normal(0, 2, (7, 7)), (1, 14, 14))
    noisy = (clean + rng.normal(size=clean.shape)).astype(np.float32)
    pilot = compute_pilot_estimate(noisy[0])[np.newaxis]
    assert rmse(refine_estimate(noisy, pilot), clean) < 0.7 * rmse(pilot, clean)
