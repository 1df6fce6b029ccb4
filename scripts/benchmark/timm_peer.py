"""What people do with a few hundred photos: a logistic regression on the features of a timm network.

python timm_peer.py TRAIN TEST takes two folders of class folders, and prints the accuracy on the second.
"""

import sys

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torchvision.datasets import ImageFolder

device = "cuda" if torch.cuda.is_available() else "cpu"
net = timm.create_model("convnext_atto.d2_in1k", pretrained=True, num_classes=0).eval()
net.to(device, memory_format=torch.channels_last)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))  # to 224 pixels


@torch.inference_mode()
def features(folder: str):
    photos = ImageFolder(folder, transform)
    batches = torch.utils.data.DataLoader(photos, batch_size=16)
    rows = [net(x.to(device, memory_format=torch.channels_last)) for x, _ in batches]
    return torch.cat(rows).cpu().numpy(), photos.targets


train, test = map(features, sys.argv[1:])
print(LogisticRegression(max_iter=1000).fit(*train).score(*test))
