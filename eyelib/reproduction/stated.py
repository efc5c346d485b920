"""The figures that the two papers print."""

import pandas as pd


def _test_scores(**rows: tuple[float, float, float]) -> pd.DataFrame:
    return pd.DataFrame(rows, index=["f1", "precision", "recall"]).T


OCTDL_IMAGES = (1231, 147, 155, 332, 22, 101, 76)  # in each class (Kulyabin et al., 2024)

# Borno et al. (2025), Tables 2 and 3
TEST_AUC = {"OCTDL": 0.9924, "Eye Disease": 0.9854}
TEST_SCORES = {
    "OCTDL": _test_scores(
        proposed=(0.9918, 0.9912, 0.9903),
        vit=(0.8498, 0.9150, 0.8203),
        dinov2=(0.8198, 0.8610, 0.7933),
        deit=(0.9121, 0.9515, 0.8608),
        vit_mae=(0.6434, 0.7990, 0.4635),
        regnet=(0.5973, 0.6497, 0.4685),
        convnext_v2=(0.6606, 0.8008, 0.5645),
        swin=(0.8927, 0.9438, 0.8522),
        efficientformer=(0.8574, 0.9273, 0.8421),
        cvt=(0.6179, 0.6862, 0.4130),
        segformer=(0.6553, 0.7173, 0.5669),
        deit_x=(0.9238, 0.9539, 0.8961),
    ),
    "Eye Disease": _test_scores(
        proposed=(0.9799, 0.9819, 0.9322),
        vit=(0.8012, 0.8675, 0.7721),
        dinov2=(0.7946, 0.8312, 0.7398),
        deit=(0.8096, 0.8571, 0.7952),
        vit_mae=(0.5299, 0.8348, 0.2378),
        regnet=(0.5120, 0.6427, 0.1640),
        convnext_v2=(0.5152, 0.5719, 0.2895),
        swin=(0.8487, 0.8598, 0.8335),
        efficientformer=(0.8437, 0.8898, 0.8133),
        cvt=(0.4105, 0.4995, 0.1138),
        segformer=(0.5254, 0.6063, 0.2879),
        deit_x=(0.8701, 0.8807, 0.8158),
    ),
}
NAMES = {
    "vit": "ViT",
    "dinov2": "DINOv2",
    "deit": "DeiT",
    "vit_mae": "ViT-MAE",
    "regnet": "RegNet",
    "convnext_v2": "ConvNeXt V2",
    "swin": "Swin",
    "efficientformer": "EfficientFormer",
    "cvt": "CvT",
    "segformer": "SegFormer",
    "deit_x": "DeiT-x",
}

# Vijayalakshmi et al. (2025): M1 to M4 in Table 1, the whole model in Table 2, and joint training
LADDER = {"accuracy": (0.934, 0.957, 0.972, 0.989), "IoU": (0.821, 0.845, 0.864, 0.887)}
GRADING = {"accuracy": 0.989, "precision": 0.988, "recall": 0.987, "f1": 0.988}
JOINT_GAINS = {"F1": 0.016, "IoU": 0.023}
