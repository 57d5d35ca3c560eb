# PIPELINE DEFINITION
# Name: commit
# Description: Write the manifest once every part is prepared, and give the dataset.
# Inputs:
#    snapshot: str
# Outputs:
#    Output: str
components:
  comp-commit:
    executorLabel: exec-commit
    inputDefinitions:
      parameters:
        snapshot:
          description: The output of snapshot.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-commit:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - commit
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef commit(snapshot: str) -> str:\n    \"\"\"Write the manifest once\
          \ every part is prepared, and give the dataset.\n\n    Args:\n        snapshot:\
          \ The output of snapshot.\n    \"\"\"\n    from kfvision_pipelines import\
          \ runtime\n\n    return runtime.commit(snapshot=snapshot)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: commit
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: commit
    tasks:
      commit:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-commit
        inputs:
          parameters:
            snapshot:
              componentInputParameter: snapshot
        taskInfo:
          name: commit
  inputDefinitions:
    parameters:
      snapshot:
        description: The output of snapshot.
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
