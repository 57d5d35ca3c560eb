"""The arguments and options that several commands share."""

from typing import Annotated

import typer

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A built-in recipe's name, or a YAML file.")]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.")
]
Data = Annotated[
    str | None, typer.Option("--data", metavar="URI", help="A folder, archive or label file: local, s3:// or obs://.")
]
WorkspaceUri = Annotated[str, typer.Option("--workspace", metavar="URI", help="Where results are kept.")]
Name = Annotated[str, typer.Option("--name", metavar="NAME", help="The model's name.", show_default="the recipe's")]
Overrides = Annotated[
    list[str] | None, typer.Option("-o", "--override", metavar="KEY=VALUE", help="Set a recipe key. Repeatable.")
]
Nodes = Annotated[int, typer.Option("--nodes", min=1, help="On one machine, this multiplies --procs.")]
Procs = Annotated[int, typer.Option("--procs", min=1, help="Workers on a node, each with a GPU if there are any.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Train anew, even if this training exists.")]
SiteWorkspace = Annotated[
    str, typer.Option("--workspace", metavar="URI", help="Where results are kept.", show_default="the chart's")
]
Namespace = Annotated[str, typer.Option("--namespace", metavar="NAME", help="Where the chart is installed.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object; progress goes to standard error.")]
RequirePromotion = Annotated[
    bool, typer.Option("--require-promotion", help="Exit with 3 unless the model ends as the champion.")
]
By = Annotated[str, typer.Option("--by", metavar="WHO", help="For the record.", show_default="your login")]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="For the record.")]
Pods = Annotated[int, typer.Option("--nodes", min=1, help="How many pods train.")]
Gpus = Annotated[int, typer.Option("--gpus-per-node", "--procs", min=0, help="0: one worker on the CPU.")]
Host = Annotated[str, typer.Option("--host", metavar="URL", help="Kubeflow Pipelines; found in a notebook.")]
Experiment = Annotated[str, typer.Option("--experiment", metavar="NAME", help="Made if need be.")]
Token = Annotated[str, typer.Option("--token", metavar="TOKEN", envvar="KFVISION_KFP_TOKEN", help="To log in.")]
Image = Annotated[str, typer.Option("--image", metavar="IMAGE", help="Send a pipeline, not use the chart's.")]
BoxFile = Annotated[str, typer.Option("--boxes", metavar="FILE", help="For keypoints: JSON with each image's boxes.")]
Detector = Annotated[
    str, typer.Option("--detector", metavar="MODEL", help="For keypoints: a model that finds the boxes.")
]
UnlabelledData = Annotated[str, typer.Option("--data", metavar="URI", help="A folder, archive or bucket of files.")]
FileOverrides = Annotated[
    list[str] | None, typer.Option("-o", "--override", metavar="KEY=VALUE", help="data.max_bad or data.exclude.")
]
LabelledFiles = Annotated[str, typer.Option("--data", metavar="URI", help="A folder, archive or label file.")]
ReadingOverrides = Annotated[
    list[str] | None,
    typer.Option(
        "-o", "--override", metavar="KEY=VALUE", help="A key that says how to read the data, such as data.format."
    ),
]
