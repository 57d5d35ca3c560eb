# PIPELINE DEFINITION
# Name: predict-part
# Description: Predict one part's new files, and store the predictions in the workspace.
# Inputs:
#    part: str
components:
  comp-predict-part:
    executorLabel: exec-predict-part
    inputDefinitions:
      parameters:
        part:
          description: One item of plan_prediction's Output.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-predict-part:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - predict_part
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef predict_part(part: str) -> None:\n    \"\"\"Predict one part's\
          \ new files, and store the predictions in the workspace.\n\n    Args:\n\
          \        part: One item of plan_prediction's Output.\n    \"\"\"\n    from\
          \ kfvision_pipelines import runtime\n\n    runtime.predict_part(part=part)\n\
          \n"
        image: kfvision:0.2.0
pipelineInfo:
  name: predict-part
root:
  dag:
    tasks:
      predict-part:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-predict-part
        inputs:
          parameters:
            part:
              componentInputParameter: part
        taskInfo:
          name: predict-part
  inputDefinitions:
    parameters:
      part:
        description: One item of plan_prediction's Output.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
