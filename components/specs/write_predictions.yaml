# PIPELINE DEFINITION
# Name: write-predictions
# Description: Write the table once every part is predicted, and give its address.
# Inputs:
#    plan: str
# Outputs:
#    Output: str
#    counts: system.Metrics
components:
  comp-write-predictions:
    executorLabel: exec-write-predictions
    inputDefinitions:
      parameters:
        plan:
          description: The output of plan_prediction.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        counts:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-write-predictions:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - write_predictions
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef write_predictions(plan: str, counts: dsl.Output[dsl.Metrics])\
          \ -> str:\n    \"\"\"Write the table once every part is predicted, and give\
          \ its address.\n\n    Args:\n        plan: The output of plan_prediction.\n\
          \    \"\"\"\n    from kfvision_pipelines import runtime\n\n    return runtime.write_predictions(plan=plan,\
          \ counts=counts)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: write-predictions
root:
  dag:
    outputs:
      artifacts:
        counts:
          artifactSelectors:
          - outputArtifactKey: counts
            producerSubtask: write-predictions
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: write-predictions
    tasks:
      write-predictions:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-write-predictions
        inputs:
          parameters:
            plan:
              componentInputParameter: plan
        taskInfo:
          name: write-predictions
  inputDefinitions:
    parameters:
      plan:
        description: The output of plan_prediction.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      counts:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
