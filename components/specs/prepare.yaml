# PIPELINE DEFINITION
# Name: prepare
# Description: Decode one part of a snapshot's new files into shards.
# Inputs:
#    part: str
components:
  comp-prepare:
    executorLabel: exec-prepare
    inputDefinitions:
      parameters:
        part:
          description: One item of snapshot's Output.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-prepare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef prepare(part: str) -> None:\n    \"\"\"Decode one part of a snapshot's\
          \ new files into shards.\n\n    Args:\n        part: One item of snapshot's\
          \ Output.\n    \"\"\"\n    from kfvision_pipelines import runtime\n\n  \
          \  runtime.prepare(part=part)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: prepare
root:
  dag:
    tasks:
      prepare:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-prepare
        inputs:
          parameters:
            part:
              componentInputParameter: part
        taskInfo:
          name: prepare
  inputDefinitions:
    parameters:
      part:
        description: One item of snapshot's Output.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
