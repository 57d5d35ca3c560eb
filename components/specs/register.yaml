# PIPELINE DEFINITION
# Name: register
# Description: Register the model, move the alias if the verdict says so, and give models:/NAME/VERSION.
# Inputs:
#    snapshot: str [Default: '']
#    verdict: str
# Outputs:
#    Output: str
#    confusion_matrix: system.ClassificationMetrics
#    metrics: system.Metrics
#    report: system.HTML
components:
  comp-register:
    executorLabel: exec-register
    inputDefinitions:
      parameters:
        snapshot:
          defaultValue: ''
          description: The output of snapshot, which adds the audit of the data to
            the report.
          isOptional: true
          parameterType: STRING
        verdict:
          description: The output of gate.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        confusion_matrix:
          artifactType:
            schemaTitle: system.ClassificationMetrics
            schemaVersion: 0.0.1
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-register:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - register
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef register(\n    verdict: str,\n    metrics: dsl.Output[dsl.Metrics],\n\
          \    confusion_matrix: dsl.Output[dsl.ClassificationMetrics],\n    report:\
          \ dsl.Output[dsl.HTML],\n    snapshot: str = \"\",\n) -> str:\n    \"\"\"\
          Register the model, move the alias if the verdict says so, and give models:/NAME/VERSION.\n\
          \n    Args:\n        verdict: The output of gate.\n        snapshot: The\
          \ output of snapshot, which adds the audit of the data to the report.\n\
          \    \"\"\"\n    from kfvision_pipelines import runtime\n\n    return runtime.register(\n\
          \        verdict=verdict, snapshot=snapshot, metrics=metrics, confusion_matrix=confusion_matrix,\
          \ report=report\n    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: register
root:
  dag:
    outputs:
      artifacts:
        confusion_matrix:
          artifactSelectors:
          - outputArtifactKey: confusion_matrix
            producerSubtask: register
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: register
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: register
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: register
    tasks:
      register:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-register
        inputs:
          parameters:
            snapshot:
              componentInputParameter: snapshot
            verdict:
              componentInputParameter: verdict
        taskInfo:
          name: register
  inputDefinitions:
    parameters:
      snapshot:
        defaultValue: ''
        description: The output of snapshot, which adds the audit of the data to the
          report.
        isOptional: true
        parameterType: STRING
      verdict:
        description: The output of gate.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      confusion_matrix:
        artifactType:
          schemaTitle: system.ClassificationMetrics
          schemaVersion: 0.0.1
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      report:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
