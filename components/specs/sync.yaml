# PIPELINE DEFINITION
# Name: sync
# Description: Copy what differs between two of folder, s3:// and obs://, and give the target.
# Inputs:
#    delete: bool [Default: False]
#    exclude: str [Default: '']
#    include: str [Default: '']
#    source: str
#    target: str
# Outputs:
#    Output: str
components:
  comp-sync:
    executorLabel: exec-sync
    inputDefinitions:
      parameters:
        delete:
          defaultValue: false
          description: Delete the files that the source lacks.
          isOptional: true
          parameterType: BOOLEAN
        exclude:
          defaultValue: ''
          description: No files that match one of these.
          isOptional: true
          parameterType: STRING
        include:
          defaultValue: ''
          description: Only files that match one of these patterns, separated by spaces.
          isOptional: true
          parameterType: STRING
        source:
          description: A folder or a file.
          parameterType: STRING
        target:
          description: It gets the source's content.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-sync:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - sync
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef sync(source: str, target: str, delete: bool = False, include:\
          \ str = \"\", exclude: str = \"\") -> str:\n    \"\"\"Copy what differs\
          \ between two of folder, s3:// and obs://, and give the target.\n\n    Args:\n\
          \        source: A folder or a file.\n        target: It gets the source's\
          \ content.\n        delete: Delete the files that the source lacks.\n  \
          \      include: Only files that match one of these patterns, separated by\
          \ spaces.\n        exclude: No files that match one of these.\n    \"\"\"\
          \n    from kfvision_pipelines import runtime\n\n    return runtime.sync(source=source,\
          \ target=target, delete=delete, include=include, exclude=exclude)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: sync
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: sync
    tasks:
      sync:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-sync
        inputs:
          parameters:
            delete:
              componentInputParameter: delete
            exclude:
              componentInputParameter: exclude
            include:
              componentInputParameter: include
            source:
              componentInputParameter: source
            target:
              componentInputParameter: target
        taskInfo:
          name: sync
  inputDefinitions:
    parameters:
      delete:
        defaultValue: false
        description: Delete the files that the source lacks.
        isOptional: true
        parameterType: BOOLEAN
      exclude:
        defaultValue: ''
        description: No files that match one of these.
        isOptional: true
        parameterType: STRING
      include:
        defaultValue: ''
        description: Only files that match one of these patterns, separated by spaces.
        isOptional: true
        parameterType: STRING
      source:
        description: A folder or a file.
        parameterType: STRING
      target:
        description: It gets the source's content.
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
