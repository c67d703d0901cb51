"""The built-in parts by name. An entry is imported only when it is used."""

import pkgutil
import re
from dataclasses import dataclass
from typing import Any

from fedminimax.errors import InputError, suggestion


def normalised(name: str) -> str:
    """Names ignore case and treat `-` and `_` alike."""
    return name.strip().lower().replace("-", "_")


def is_hub_name(model: object) -> bool:
    """Whether a resolved --model or --init is OWNER/NAME on the Hugging Face hub. Paths are absolute by then."""
    return isinstance(model, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model))


def _key(name: str) -> str:
    """FashionMNIST is fashion-mnist, and CODA+ is CODA_Plus."""
    return normalised(name).replace("_", "").replace("+", "plus")


@dataclass(frozen=True)
class Entry:
    name: str
    target: str
    summary: str


class Catalog:
    def __init__(self, kind: str, package: str, *entries: tuple[str, str, str]) -> None:
        self.kind = kind
        self.entries = [Entry(name, f"fedminimax.{package}.{target}", summary) for name, target, summary in entries]
        self.names = [entry.name for entry in self.entries]
        self._by_key = {_key(entry.name): entry for entry in self.entries}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and _key(name) in self._by_key

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            hint = suggestion(name, self.names)
            raise InputError(f"unknown {self.kind} {name!r}.{hint} Choose from: {', '.join(self.names)}.")
        return self._by_key[_key(name)]

    def load(self, name: str) -> Any:
        return pkgutil.resolve_name(self[name].target)


ALGORITHMS = Catalog(
    "algorithm",
    "algorithms",
    ("CDMA_NC", "local_sgda:LocalSgda", "local descent-ascent steps, then the average"),
    ("CDMA_ONE", "cdma:CdmaOne", "local steps corrected by the mean field at the round's start"),
    ("CDMA_ADA", "cdma:CdmaAda", "CDMA_ONE with a recursive estimate of the mean field and falling rates"),
    ("Local_SGDA", "local_sgda:LocalSgda", "another name for CDMA_NC"),
    ("Local_SGDA_Plus", "local_sgda:LocalSgdaPlus", "the dual player answers a snapshot of the primal"),
    ("Extra_Step_Local_SGD", "extra_step:ExtraStep", "local extragradient steps"),
    ("CODA_Plus", "coda:CodaPlus", "stages with a falling rate and a proximal anchor"),
    ("CODASCA", "coda:Codasca", "CODA_Plus with control variates for both players"),
    ("Catalyst_Scaffold_S", "scaffold_s:CatalystScaffoldS", "Scaffold_S with a proximal anchor"),
    ("Scaffold_S", "scaffold_s:ScaffoldS", "corrected local steps in rounds of random length"),
    ("FedAvg", "local_sgda:LocalSgda", "local steps, averaged by sample count"),
    ("FedProx", "fedprox:FedProx", "FedAvg with a pull towards the round's start"),
    ("FedGAN", "local_sgda:LocalSgda", "FedAvg with local Adam on both players"),
    ("SCAFFOLD", "scaffold:Scaffold", "local steps corrected by stored control variates"),
    ("FedGDA_GT", "fedgda_gt:FedGdaGt", "CDMA_ONE with full gradients and every client"),
    ("FSGDA", "local_sgda:LocalSgda", "Local_SGDA with a server rate for each player"),
    ("SAGDA", "sagda:Sagda", "local steps corrected by fields on one batch, gathered first"),
    ("Momentum_Local_SGDA", "momentum:MomentumLocalSgda", "local steps with momentum that the server averages"),
    ("FedSGDA_M", "momentum:FedSgdaM", "the same with variance-reduced momentum"),
    ("FESS_GDA", "fess_gda:FessGda", "FSGDA with a pull towards a moving average of the primal player"),
    ("FedSGDA_Plus", "local_sgda:LocalSgdaPlus", "Local_SGDA_Plus with a server rate for each player"),
    ("FedAdam", "fedadam:FedAdam", "FedAvg with Adam on the server"),
    ("AFL", "local_sgda:LocalSgda", "one step a round by every client, as for --task fair"),
    ("DRFA", "drfa:Drfa", "draws clients by their weights under --task fair, which the server moves"),
    ("FedMM", "fedmm:FedMm", "local steps on an augmented Lagrangian, for domain-adversarial training"),
    ("Fed_Norm_SGDA", "fed_norm_sgda:FedNormSgda", "Local_SGDA that evens out unequal numbers of local steps"),
)
TASKS = Catalog(
    "task",
    "tasks",
    ("auc", "auc:Auc", "AUC maximisation as a minimax game"),
    ("gan", "gan.task:Gan", "a generator of images, of a table's rows, or of points or signals"),
    ("robust", "robust:Robust", "a classifier against a perturbation of its inputs"),
    ("fair", "fair:Fair", "a classifier for its worst class, client or subgroup"),
    ("constrained", "constrained:Constrained", "a classifier under limits on its rates, overall or by group"),
    ("classify", "classify:Classify", "plain classification: a game with no dual player"),
    ("regress", "regress:Regress", "regression on real-valued targets, with no dual player"),
    ("saddle", "saddle:Saddle", "a synthetic quadratic game whose solution is known"),
)
DATASETS = Catalog(
    "dataset",
    "data.sources",
    ("digits", "digits:read_digits", "1,797 handwritten 8×8 digits from scikit-learn; needs no network"),
    ("mnist", "mnist:read_mnist", "70,000 handwritten 28×28 digits"),
    ("fashion-mnist", "mnist:read_fashion_mnist", "70,000 28×28 pictures of clothing"),
    ("cifar10", "cifar:read_cifar10", "60,000 32×32 colour pictures in 10 classes"),
    ("cifar100", "cifar:read_cifar100", "60,000 32×32 colour pictures in 100 classes"),
    ("celeba", "celeba:read_celeba", "202,599 faces with identities and 40 attributes; fetched by hand"),
)
_ARRAYS = (
    ("named", "reading:NamedSource", "one of the datasets above"),
    ("code", "sources.own_code:CodeSource", "arrays or a Dataset, from Python or from a user's function"),
    ("npz", "sources.npz:NpzSource", "a NumPy archive"),
    ("images", "sources.image_folder:ImageFolderSource", "a folder of images"),
    ("can", "sources.can:CanSource", "CAN logs"),
)
_FITTED = (
    ("table", "tabular.training:TableSource", "a table, or a folder of them"),
    ("libsvm", "tabular.libsvm:LibsvmSource", "a LIBSVM file"),
)
# A further kind is that of the files whose suffix is its name.
SOURCES = Catalog("kind of data", "data", *_ARRAYS, *_FITTED)
# The kinds that have columns, to which an encoding is fitted.
TABULAR = tuple(name for name, *_ in _FITTED)
# The networks whose size and penalty follow from a table's.
TABLE_MODELS = ("table-ensemble", "table-net")
_CLASSIFIERS = (
    ("linear", "classifiers:linear", "one dense layer"),
    (
        "table-ensemble",
        "ensemble:table_ensemble",
        "linear, shallow and deep members, blended on left-out rows; arguments: hidden, folds, knots, pieces",
    ),
    (
        "table-net",
        "tabular:table_net",
        "an embedding of each number, then dense layers; arguments: hidden=64, knots=24",
    ),
    ("mlp", "classifiers:mlp", "dense layers with ReLU; arguments: hidden=200,200"),
    ("lenet", "classifiers:lenet", "two convolutions and three dense layers; arguments: last_relu=false"),
    ("strided-cnn", "classifiers:strided_cnn", "two strided convolutions and two dense layers, for --threat pgd"),
    ("cifar-net", "classifiers:cifar_net", "three convolutions and two dense layers"),
    ("four-conv", "classifiers:four_conv", "four convolutions with BatchNorm and dropout, as in the Zeno++ paper"),
    ("can-cnn", "classifiers:can_cnn", "three convolutions with BatchNorm, for CAN logs; arguments: width=64"),
    ("resnet18", "classifiers:resnet18", "torchvision's ResNet-18, untrained"),
    ("resnet34", "classifiers:resnet34", "torchvision's ResNet-34, untrained"),
    ("resnet50", "classifiers:resnet50", "torchvision's ResNet-50, untrained"),
    ("densenet121", "classifiers:densenet121", "torchvision's DenseNet-121, untrained"),
    ("mobilenet-v2", "classifiers:mobilenet_v2", "torchvision's MobileNetV2, untrained"),
)
_GANS = (
    (
        "table-chain",
        "chain:table_chain",
        "a table's columns, each from those before it, with no discriminator; arguments: hidden=64",
    ),
    ("dense-gan", "row_gans:dense_gan", "a GAN with two dense hidden layers a side, for tables, points and signals"),
    ("point-gan", "row_gans:point_gan", "a GAN whose generator is a mixture, for points of a few dimensions"),
    ("small-gan", "gans:small_gan", "a GAN with one dense hidden layer a side, for tiny images"),
    ("narrow-dcgan", "gans:narrow_dcgan", "a DCGAN that two cores can train; arguments: hidden=128"),
    ("dcgan", "gans:dcgan", "Radford et al.'s GAN, for any size that halves; arguments: discriminator_norm=true"),
    ("resnet-gan", "gans:resnet_gan", "a residual GAN, for colour images of 32 or 64 pixels"),
    ("cdma-gan", "gans:cdma_gan", "the CDMA paper's GAN for 28×28 images, with 7.8 million parameters"),
)
MODELS = Catalog("model", "models", *_CLASSIFIERS)
GANS = Catalog("model", "models", *_GANS)
ALL_MODELS = Catalog("model", "models", *_CLASSIFIERS, *_GANS)
CHAIN = "table-chain"
# For each generator that makes no images, what it makes.
GENERATED_BY = {CHAIN: ["tables"], "dense-gan": ["tables", "points", "signals"], "point-gan": ["points"]}
FEATURE_NETWORKS = ("auto", "classifier", "random", "inception", "dinov2")
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
PARTITIONS = Catalog(
    "partition",
    "data",
    ("iid", "partitioners:iid", "equal random shares"),
    ("label", "partitioners:label", "sorted by label, with a --similarity share scattered at random"),
    ("dirichlet", "partitioners:dirichlet", "equal sizes, class proportions from Dir(--concentration)"),
    ("shards", "partitioners:shards", "--classes-per-client classes each"),
    ("quantity", "partitioners:quantity", "random rows, sizes from Dir(--concentration)"),
    ("natural", "partitioners:natural", "the clients that the data names"),
    ("shared", "partitioners:shared", "every client draws from all the data"),
)
# In the order in which they encode.
TRANSFORMS = Catalog(
    "reply transform",
    "federation.transforms",
    ("momentum", "momentum:WorkerMomentum", "a running sum of each client's updates"),
    ("personal", "personal:WithoutPersonal", "the personal layers' part of each vector stays behind"),
    ("privacy", "privacy:ClientPrivacy", "each vector is clipped, and gets noise"),
    ("compress", "compression:Compression", "a compressor, with error feedback"),
)
COMPRESSORS = Catalog(
    "compressor",
    "federation",
    ("topk", "compressors:TopK", "the given share of the values, the largest"),
    ("randk", "compressors:RandK", "the given share of the values, drawn at random"),
    ("bits", "compressors:Bits", "every value in 1 to 8 bits"),
    ("lowrank", "compressors:LowRank", "each weight matrix as a product of the given rank"),
)
AGGREGATORS = Catalog(
    "aggregator",
    "federation.aggregators",
    ("mean", "rules:mean", "the plain mean, which one hostile client can move anywhere"),
    ("median", "rules:median", "the median of each coordinate"),
    ("trimmed_mean", "rules:trimmed_mean", "each coordinate's mean without its f lowest and f highest values"),
    ("meamed", "rules:meamed", "each coordinate's mean of the n − f values nearest its median"),
    ("krum", "rules:krum", "the reply that is closest to its n − f − 2 nearest"),
    ("multi_krum", "rules:multi_krum", "the mean of the n − f best replies by Krum's score"),
    ("geometric_median", "rules:geometric_median", "the point with the least sum of distances to the replies"),
    ("centered_clipping", "rules:centered_clipping", "the last result, plus the mean of clipped differences from it"),
    ("mda", "rules:mda", "the mean of the n − f replies with the smallest diameter"),
    ("brute", "rules:mda", "another name for mda"),
)
PRE_AGGREGATORS = Catalog(
    "pre-aggregator",
    "federation.aggregators",
    ("nnm", "rules:nnm", "each reply becomes the mean of its n − f nearest"),
    ("bucketing", "rules:bucketing", "the means of shuffled groups of --bucket-size"),
    ("arc", "rules:arc", "the longest replies are clipped to the length of the next"),
)
ATTACKS = Catalog(
    "attack",
    "federation.simulation",
    ("sign_flip", "attacks:sign_flip", "the client's own reply times −10"),
    ("label_flip", "attacks:label_flip", "an honest reply from training on flipped labels"),
    ("little", "attacks:little", "the honest mean, less 1.5 honest deviations"),
    ("empire", "attacks:empire", "the honest mean, less 1.1 times itself"),
    ("mimic", "attacks:mimic", "a copy of one honest reply"),
    ("gaussian", "attacks:gaussian", "standard normal noise"),
    ("nan", "attacks:nan", "not a number"),
    ("coordinate", "attacks:coordinate", "the honest mean, with a spike in one coordinate"),
)
