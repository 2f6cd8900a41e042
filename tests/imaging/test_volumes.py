import gzip
import itertools

import nibabel
import numpy as np
import pytest

from dloss_hf import DlossError
from dloss_hf.imaging.volumes import load_volume
from tests.imaging.builders import AFFINE, save_volume, small_scan


def test_ras_and_lps_load_to_equal_arrays(tmp_path):
    ras = np.zeros((4, 5, 6), np.int16)
    ras[0, 1, 2] = 1
    lps = np.zeros((4, 5, 6), np.int16)
    lps[3, 3, 2] = 1
    lps_affine = np.array([[-1, 0, 0, 3], [0, -1, 0, 4], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    nibabel.save(nibabel.Nifti1Image(ras, np.eye(4)), tmp_path / "ras.nii")
    nibabel.save(nibabel.Nifti1Image(lps, lps_affine), tmp_path / "lps.nii.gz")
    for name in ("ras.nii", "lps.nii.gz"):
        volume = load_volume(tmp_path / name)
        assert np.array_equal(volume.voxels, ras)
        assert np.array_equal(volume.affine, np.eye(4))


def test_all_48_storage_orders_load_alike(tmp_path):
    voxels, _ = small_scan()
    for letters in itertools.product("RL", "AP", "SI"):
        for order in itertools.permutations(letters):
            volume = load_volume(save_volume(tmp_path / "scan.nii", voxels, order))
            assert np.array_equal(volume.voxels, voxels)
            assert np.allclose(volume.affine, AFFINE)


def test_header_scaling_units_and_a_single_time_point(tmp_path):
    image = nibabel.Nifti2Image(np.full((2, 3, 4, 1), 600, np.uint16), np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_slope_inter(2, -1024)
    image.header.set_xyzt_units("meter", "sec")
    nibabel.save(image, tmp_path / "SCAN.NII.GZ")
    volume = load_volume(tmp_path / "SCAN.NII.GZ")
    assert np.array_equal(volume.voxels, np.full((2, 3, 4), 176))
    assert np.allclose(volume.spacing, [1, 2, 3])


@pytest.mark.parametrize(
    ("voxels", "affine", "cause"),
    [
        (np.zeros((3, 3, 3, 2), np.int16), np.eye(4), "3-D volume"),
        (np.zeros((3, 3), np.int16), np.eye(4), "3-D volume"),
        (np.array([[[0, np.nan]]], np.float32), np.eye(4), "NaN"),
        (np.array([[[0, -np.inf]]], np.float32), np.eye(4), "infinite"),
        (np.zeros((3, 3, 3), np.complex64), np.eye(4), "complex"),
        (np.zeros((3, 3, 3), np.int16), None, "orientation"),
    ],
)
def test_unusable_volumes_are_named(tmp_path, voxels, affine, cause):
    nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / "odd.nii")
    with pytest.raises(DlossError, match=f"odd.nii.*{cause}"):
        load_volume(tmp_path / "odd.nii")


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz"])
def test_a_file_cut_anywhere_is_named(tmp_path, name):
    path = save_volume(tmp_path / name, small_scan()[0])
    whole = path.read_bytes()
    for length in (0, 5, 100, 400, len(whole) // 2, len(whole) - 3):
        path.write_bytes(whole[:length])
        with pytest.raises(DlossError, match=f"{name} is cut short"):
            load_volume(path)


def test_one_changed_byte_in_a_gzip_file_is_noticed(tmp_path):
    plain = save_volume(tmp_path / "scan.nii", np.zeros((40, 40, 40), np.int16)).read_bytes()
    packed = bytearray(gzip.compress(plain, compresslevel=0))
    packed[5000] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(packed)
    with pytest.raises(DlossError, match="damaged"):
        load_volume(tmp_path / "scan.nii.gz")


def test_a_huge_volume_is_refused_from_its_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    header.set_data_offset(352)
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(DlossError, match=r"huge\.nii.*over the limit"):
        load_volume(tmp_path / "huge.nii")
